//! The kernels, and how an op becomes launches of them.
