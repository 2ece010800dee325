//! specs, model families and passes
