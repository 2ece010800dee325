//! Drivers of the ops other than matrix products and attention: they deal out the work, and call the microkernels.
//!
//! Each needs the views of a sound launch of its op.

pub mod cached;
pub mod columns;
pub mod convolve;
pub mod elementwise;
pub mod experts;
pub mod head;
pub mod linear_attention;
pub mod norm;
pub mod ranking;
pub mod rows;
pub mod sample;
pub mod scan;
pub mod squares;
