//! Scores both sides of a check on samples.
