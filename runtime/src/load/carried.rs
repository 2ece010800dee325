//! The tensors of a base model that a trained model takes over unchanged: towers, prediction layers and buffers.

use std::cmp::Reverse;
use std::path::Path;

use ftc_formats::model::{ShardWriter, Shards, Stored};
use ftc_formats::tensors::{Dtype, Element, TensorFiles};
use ftc_ir::{DType, Result};

use super::PIECE;
use crate::halves::encode;
use crate::window::runs;

/// The base's files, and the names of those tensors in them.
#[derive(Clone, Copy, Default)]
pub struct Carried<'a>(pub(super) Option<(&'a TensorFiles, &'a [String])>);

/// One of them, as it is written.
struct Tensor<'a> {
    files: &'a TensorFiles,
    name: &'a str,
    shape: &'a [usize],
    dtype: Dtype,
    /// A trained model's config describes no 4-bit or FP8 codes, so those become floats of its type.
    decoded_to: Option<DType>,
}

impl<'a> Carried<'a> {
    fn tensors(self, model_type: DType) -> impl Iterator<Item = Tensor<'a>> {
        self.0.into_iter().flat_map(move |(files, names)| {
            names.iter().filter_map(move |name| {
                let info = files.info(name)?;
                let decoded_to = (info.four_bit.is_some() || info.is_fp8).then_some(model_type);
                let dtype = decoded_to.map_or(info.dtype, Element::stored);
                Some(Tensor { files, name, shape: &info.shape, dtype, decoded_to })
            })
        })
    }

    /// In a model of this type.
    pub fn bytes(self, dtype: DType) -> usize {
        self.tensors(dtype).map(|tensor| tensor.dtype.bytes(tensor.shape)).sum()
    }

    /// Writes a model's weights into `folder`: these, and its `own` tensors of `dtype`, whose bytes `fill` gives.
    pub fn write_beside<T>(
        self,
        (own, dtype): (&[Stored<T>], DType),
        (folder, shard_bytes): (&Path, usize),
        fill: impl FnOnce(&mut ShardWriter) -> Result<()>,
    ) -> Result<Shards> {
        // With the widest types first, every tensor is aligned.
        let mut carried = Vec::from_iter(self.tensors(dtype));
        carried.sort_by_key(|tensor| Reverse(tensor.dtype.bitsize()));
        let (before, after) =
            carried.split_at(carried.partition_point(|it| it.dtype.bitsize() > dtype.stored().bitsize()));
        let entry = |tensor: &Tensor<'a>| (tensor.name, tensor.shape, tensor.dtype);
        let own = own.iter().map(|tensor| (tensor.name.as_str(), &tensor.shape[..], dtype.stored()));
        let table = Vec::from_iter(before.iter().map(entry).chain(own).chain(after.iter().map(entry)));

        let mut writer = ShardWriter::create(folder, &table, shard_bytes)?;
        before.iter().try_for_each(|tensor| tensor.write(&mut writer))?;
        fill(&mut writer)?;
        after.iter().try_for_each(|tensor| tensor.write(&mut writer))?;
        writer.finish()
    }
}

impl Tensor<'_> {
    fn write(&self, writer: &mut ShardWriter) -> Result<()> {
        let Some(dtype) = self.decoded_to else {
            let mut buffer = vec![0; PIECE];
            return runs(0..self.dtype.bytes(self.shape), PIECE).try_for_each(|part| {
                self.files.read_bytes(self.name, part.start, &mut buffer[..part.len()])?;
                writer.write(&buffer[..part.len()])
            });
        };
        let (mut values, mut rounded) = (vec![0.0; PIECE], vec![0; PIECE]);
        runs(0..self.shape.iter().product(), PIECE).try_for_each(|part| {
            self.files.read_f32(self.name, part.start, &mut values[..part.len()])?;
            writer.write(encode(dtype, &values[..part.len()], &mut rounded[..part.len()]))
        })
    }
}
