//! How translators' tokenizers name the language of a text, and the one to translate into.

use lockstep_error::{Error, Result};

use super::class::Class;
use super::config::TokenizerConfig;
use super::{Tokenizer, pipeline};

/// In the order of their ids. mBART has the first 25, and mBART-50 all.
const MBART_LANGUAGES: &str = "ar_AR cs_CZ de_DE en_XX es_XX et_EE fi_FI fr_XX gu_IN hi_IN it_IT ja_XX kk_KZ ko_KR \
    lt_LT lv_LV my_MM ne_NP nl_XX ro_RO ru_RU si_LK tr_TR vi_VN zh_CN af_ZA az_AZ bn_IN fa_IR he_IL hr_HR id_ID ka_GE \
    km_KH mk_MK ml_IN mn_MN mr_IN pl_PL ps_AF pt_XX sv_SE sw_KE ta_IN te_IN th_TH tl_XX uk_UA ur_PK xh_ZA gl_ES sl_SI";
const MAX_LISTED_CODES: usize = 8;

/// Where a model wants the token of the language that it is to write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TargetLanguage {
    /// It is the first that the decoder generates.
    FirstToken(u32),
    /// It is the one that the decoder starts with.
    DecoderStart(u32),
    /// It goes before the encoder's text.
    BeforeSource(u32),
}

impl Tokenizer {
    /// Marks every text from now on as being in this language.
    pub fn set_source_language(&mut self, code: &str) -> Result<()> {
        if self.config.class.usual_language().is_none() {
            return Err(Error::input("this model is not told the language of its texts")
                .with_hint("leave out --source-language"));
        }
        self.language_id(code)?;
        self.config.set("src_lang", code);
        let processor = pipeline::post_processor(&self.inner, &self.config)?;
        self.inner.with_post_processor(Some(processor));
        Ok(())
    }

    pub fn target_language(&self, code: &str) -> Result<TargetLanguage> {
        let id = self.language_id(code)?;
        Ok(match self.config.class {
            Class::Marian => TargetLanguage::BeforeSource(id),
            Class::Mbart => TargetLanguage::DecoderStart(id),
            _ => TargetLanguage::FirstToken(id),
        })
    }

    fn language_id(&self, code: &str) -> Result<u32> {
        let added = self.inner.get_added_tokens_decoder();
        let codes = added.iter().filter_map(|(&id, token)| Some((self.config.class.language_of(&token.content)?, id)));
        let mut codes: Vec<_> = codes.collect();
        if let Some(&(_, id)) = codes.iter().find(|(known, _)| *known == code) {
            return Ok(id);
        }
        if codes.is_empty() {
            return Err(Error::input("this model's tokenizer has no tokens for languages")
                .with_hint("leave out --source-language and --target-language"));
        }
        // Those that start alike come first.
        let start: String = code.to_lowercase().chars().take(2).collect();
        codes.sort_by_key(|&(known, _)| (!known.starts_with(&start), known));
        let some: Vec<_> = codes.iter().take(MAX_LISTED_CODES).map(|(known, _)| *known).collect();
        Err(Error::input(format!("the model has no language {code:?}")).with_hint(format!(
            "it has {}, such as {}",
            codes.len(),
            some.join(", ")
        )))
    }
}

impl Class {
    /// That of a text, unless `src_lang` says otherwise. Nothing for a class that does not mark its texts.
    pub fn usual_language(self) -> Option<&'static str> {
        match self {
            Self::Nllb => Some("eng_Latn"),
            Self::Mbart | Self::Mbart50 => Some("en_XX"),
            Self::M2m100 => Some("en"),
            _ => None,
        }
    }

    /// The languages whose tokens the class puts after a SentencePiece model's pieces.
    pub fn own_languages(self) -> impl Iterator<Item = &'static str> {
        let count = match self {
            Self::Mbart => 25,
            Self::Mbart50 => usize::MAX,
            _ => 0,
        };
        MBART_LANGUAGES.split(' ').take(count)
    }

    /// The code of the language that an added token stands for.
    pub fn language_of(self, token: &str) -> Option<&str> {
        match self {
            Self::Marian => token.strip_prefix(">>")?.strip_suffix("<<"),
            Self::M2m100 => token.strip_prefix("__")?.strip_suffix("__"),
            Self::Nllb | Self::Mbart | Self::Mbart50 => Some(token).filter(|token| !token.starts_with('<')),
            _ => None,
        }
    }
}

/// The text of the token that marks each text's language.
pub fn source_token(config: &TokenizerConfig) -> Option<String> {
    let code = config.get("src_lang").as_str().or(config.class.usual_language())?;
    Some(if config.class == Class::M2m100 { format!("__{code}__") } else { code.into() })
}
