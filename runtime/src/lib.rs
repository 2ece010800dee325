//! the trainer and the executor of plans
