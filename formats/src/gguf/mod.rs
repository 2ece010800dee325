//! GGUF, the file that llama.cpp and Ollama load: settings, the tokenizer and the tensors, all in one.

mod architecture;
mod writer;

pub use architecture::{Architecture, Tensor};
pub use writer::{Encoding, GgufWriter, Metadata, is_gguf, quantize};
