//! What a model's outputs decide, and the names of the figures that follow from that.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Goal {
    Label,
    /// Any number of labels, each on its own.
    Labels,
    /// One number.
    Score,
    /// A label for each token.
    Tags,
    /// A word of the vocabulary in each token's place.
    Tokens,
    /// The token after each of the text's.
    NextTokens,
    /// Each token of another text, as in a translation.
    TargetTokens,
    Answer,
    Choice,
    Embedding,
    /// Numbers of which nothing is known.
    Values,
}

impl Goal {
    /// The measures of how alike two sides are.
    pub fn agreements(self) -> &'static [&'static str] {
        match self {
            Self::Label | Self::Choice => &["top_label"],
            Self::Labels => &["labels"],
            Self::Score => &["rank_correlation"],
            Self::Tags => &["tags"],
            Self::Tokens => &["top_token"],
            Self::NextTokens | Self::TargetTokens => &["top_token", "kl_divergence"],
            Self::Answer => &["answer_span"],
            Self::Embedding | Self::Values => &["cosine"],
        }
    }

    /// The measures of how well one side does.
    pub fn metrics(self) -> &'static [&'static str] {
        match self {
            Self::Label | Self::Choice => &["accuracy"],
            Self::Labels => &["multi_label_f1"],
            Self::Score => &["pearson", "spearman", "ndcg@10", "mrr@10"],
            Self::Tags => &["entity_f1"],
            Self::NextTokens | Self::TargetTokens => &["perplexity"],
            Self::Answer => &["exact_match", "f1"],
            Self::Embedding => &["spearman", "ndcg@10", "mrr@10"],
            Self::Tokens | Self::Values => &[],
        }
    }

    pub fn generates(self) -> bool {
        matches!(self, Self::NextTokens | Self::TargetTokens)
    }

    /// Whether the outputs have a logit for each word of the vocabulary.
    pub fn reads_vocabulary(self) -> bool {
        self == Self::Tokens || self.generates()
    }
}

/// Whether less of this metric or agreement is better. All others are at most 1, which is best.
pub fn is_loss(name: &str) -> bool {
    ["perplexity", "kl_divergence"].contains(&name)
}
