//! The 4-bit formats of bitsandbytes.
