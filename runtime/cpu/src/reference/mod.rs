//! Plain, slow kernels: the oracle for every other.
