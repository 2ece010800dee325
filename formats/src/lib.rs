//! models, tokenizers, data sets and adapters on disk
