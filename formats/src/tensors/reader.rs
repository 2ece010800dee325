//! Reads tensors by name and position, whichever format and files hold them.

mod fingerprint;
mod four_bit;
mod fp8;
mod mxfp4;

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use bytemuck::Pod;
use four_bit::Scales;
pub use four_bit::{FourBit, FourBitPart};
use ftc_ir::{Diagnostic, Result};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::{Dtype, TensorInfo, header, torch};
use crate::files;

/// Elements converted at a time, on the stack.
const CHUNK: usize = 8192;
/// Bytes that a fingerprint takes from each of a tensor's start, middle and end.
const SAMPLE: usize = 128;

/// The tensors of one or more files. Reads are positional, so threads share it freely.
#[derive(Debug)]
pub struct TensorFiles {
    files: Vec<(PathBuf, File)>,
    tensors: BTreeMap<String, Tensor>,
    mxfp4: mxfp4::Matrices,
    /// By the file and offset of their codes, which renaming keeps.
    fp8: BTreeMap<(usize, u64), fp8::BlockScales>,
}

#[derive(Debug)]
struct Tensor {
    info: TensorInfo,
    file: usize,
    offset: u64,
    bytes: usize,
    /// If the bytes are 4-bit codes.
    scales: Option<Box<Scales>>,
}

impl TensorFiles {
    /// Reads the headers, and checks each file's length against its header. A `.bin` file is taken for PyTorch's own
    /// format, and any other for safetensors.
    pub fn open(paths: impl IntoIterator<Item = impl AsRef<Path>>) -> Result<Self> {
        let mut opened =
            Self { files: Vec::new(), tensors: BTreeMap::new(), mxfp4: Default::default(), fp8: BTreeMap::new() };
        for path in paths {
            opened.add(path.as_ref())?;
        }
        Ok(opened)
    }

    fn add(&mut self, path: &Path) -> Result<()> {
        let file = File::open(path).map_err(|error| Diagnostic::io("open", path, &error))?;
        refuse_lfs_pointer(&file, path)?;
        let is_torch = path.extension().is_some_and(|ending| ending == "bin");
        let entries = if is_torch { torch::entries(&file, path) } else { header::entries(&file, path) }?;
        let file_number = self.files.len();
        self.files.push((path.to_owned(), file));
        for (name, info, place) in entries {
            if let Some(other) = self.path_of(&name) {
                return Err(Diagnostic::new(
                    format!("tensor `{name}` is in both {} and {}", other.display(), path.display()),
                    "the files come from different saves; copy or download the whole model again",
                ));
            }
            let bytes = (place.end - place.start) as usize;
            let tensor = Tensor { info, file: file_number, offset: place.start, bytes, scales: None };
            self.tensors.insert(name, tensor);
        }
        Ok(())
    }

    /// Replaces a tensor by its equal, consecutive `parts`, each of this shape; unless one of their names is taken.
    /// 4-bit codes can be renamed, but not cut.
    pub(crate) fn split(&mut self, name: &str, parts: Vec<String>, shape: &[usize]) {
        if parts.iter().any(|part| self.tensors.contains_key(part)) {
            return;
        }
        if let [renamed] = &parts[..] {
            let tensor = self.tensors.remove(name);
            self.tensors.extend(tensor.map(|tensor| {
                (renamed.clone(), Tensor { info: TensorInfo { shape: shape.to_vec(), ..tensor.info }, ..tensor })
            }));
        } else if self.tensors.get(name).is_some_and(|tensor| tensor.scales.is_none())
            && let Some(Tensor { info, file, offset, bytes, .. }) = self.tensors.remove(name)
        {
            let (info, bytes) = (TensorInfo { shape: shape.to_vec(), ..info }, bytes / parts.len());
            let part = |index: usize| Tensor {
                info: info.clone(),
                file,
                offset: offset + (index * bytes) as u64,
                bytes,
                scales: None,
            };
            self.tensors.extend(parts.into_iter().zip((0..).map(part)));
        }
    }

    pub fn info(&self, name: &str) -> Option<&TensorInfo> {
        self.tensors.get(name).map(|tensor| &tensor.info)
    }

    /// In alphabetical order.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.tensors.keys().map(String::as_str)
    }

    pub fn path_of(&self, name: &str) -> Option<&Path> {
        self.tensors.get(name).map(|tensor| self.files[tensor.file].0.as_path())
    }

    pub(crate) fn into_table(self) -> BTreeMap<String, TensorInfo> {
        self.tensors.into_iter().map(|(name, tensor)| (name, tensor.info)).collect()
    }

    /// Fills `out` from the flattened tensor, starting at `first_element`.
    pub fn read_f32(&self, name: &str, first_element: usize, out: &mut [f32]) -> Result<()> {
        self.widened(self.floats(name, first_element, out.len())?, first_element, out)
    }

    fn widened(&self, tensor: &Tensor, first_element: usize, out: &mut [f32]) -> Result<()> {
        match tensor.info.dtype {
            Dtype::BF16 => self.convert(tensor, first_element, out, <[bf16]>::convert_to_f32_slice),
            Dtype::F16 => self.convert(tensor, first_element, out, <[f16]>::convert_to_f32_slice),
            _ => self.read(tensor, first_element, out),
        }
    }

    /// Like [`Self::read_f32`], rounding to nearest even.
    pub fn read_bf16(&self, name: &str, first_element: usize, out: &mut [bf16]) -> Result<()> {
        let tensor = self.floats(name, first_element, out.len())?;
        match tensor.info.dtype {
            Dtype::F32 => self.convert(tensor, first_element, out, |from, to| to.convert_from_f32_slice(from)),
            Dtype::F16 => self.convert(tensor, first_element, out, |from: &[f16], to| {
                to.iter_mut().zip(from).for_each(|(to, from)| *to = bf16::from_f32(from.to_f32()));
            }),
            _ => self.read(tensor, first_element, out),
        }
    }

    /// Fills `out` with a tensor's bytes as they are stored, from byte `first` on.
    pub fn read_bytes(&self, name: &str, first: usize, out: &mut [u8]) -> Result<()> {
        let tensor = self.tensors.get(name).filter(|tensor| first.saturating_add(out.len()) <= tensor.bytes);
        self.read_stored(tensor.ok_or_else(|| Diagnostic::bug(format!("`{name}` has no such bytes")))?, first, out)
    }

    /// Tells checkpoints apart without reading them whole. It does not depend on how they are cut into files.
    pub fn sample_fingerprint(&self) -> Result<String> {
        let mut hasher = blake3::Hasher::new();
        let mut buffer = [0u8; SAMPLE];
        for (name, tensor) in &self.tensors {
            // As the safetensors header has them, since checkpoints and exports store the result.
            let described = serde_json::json!([name, tensor.info.dtype, tensor.info.shape]);
            hasher.update(described.to_string().as_bytes());
            let sample = &mut buffer[..tensor.bytes.min(SAMPLE)];
            let last = tensor.bytes - sample.len();
            for start in [0, last / 2, last] {
                self.read_stored(tensor, start, sample)?;
                hasher.update(sample);
            }
        }
        Ok(files::fingerprint(hasher.finalize()))
    }

    fn floats(&self, name: &str, first: usize, count: usize) -> Result<&Tensor> {
        let Some(tensor) = self.tensors.get(name) else {
            let hint = ftc_ir::nearest(name, self.names()).map(|near| format!("; the nearest name is `{near}`"));
            let mut missing = Diagnostic::new(
                format!("the weights have no tensor `{name}`{}", hint.unwrap_or_default()),
                "check that the weights and their config belong to the same model",
            );
            missing.place = self.files.first().map(|(path, _)| path.display().to_string());
            return Err(missing);
        };
        let problem = if !tensor.info.is_readable() {
            Diagnostic::new(
                format!("tensor `{name}` is stored as {}", tensor.info.dtype),
                "use a checkpoint whose weights are F32, BF16 or F16",
            )
        } else if first.saturating_add(count) > tensor.info.elements() {
            Diagnostic::new(
                format!(
                    "tensor `{name}` has shape {:?}, too small for {count} elements from {first}",
                    tensor.info.shape
                ),
                "check that the weights and their config belong to the same model",
            )
        } else {
            return Ok(tensor);
        };
        Err(problem.at(self.files[tensor.file].0.display()))
    }

    /// `T` is the type that the tensor's `info` gives.
    fn read<T: Pod>(&self, tensor: &Tensor, first: usize, out: &mut [T]) -> Result<()> {
        match &tensor.scales {
            None if tensor.info.is_fp8 => self.decode_fp8(tensor, first, bytemuck::cast_slice_mut(out)),
            Some(scales) => self.decode(tensor, scales, first, bytemuck::cast_slice_mut(out)),
            None if tensor.is_mxfp4() => self.decode_mxfp4(tensor, first, bytemuck::cast_slice_mut(out)),
            None => self.read_stored(tensor, first, out),
        }
    }

    fn read_stored<T: Pod>(&self, tensor: &Tensor, first: usize, out: &mut [T]) -> Result<()> {
        let (path, file) = &self.files[tensor.file];
        file.read_exact_at(bytemuck::cast_slice_mut(out), tensor.offset + (first * size_of::<T>()) as u64)
            .map_err(|error| Diagnostic::io("read", path, &error))
    }

    fn convert<Stored: Pod, T>(
        &self,
        tensor: &Tensor,
        first: usize,
        out: &mut [T],
        convert: impl Fn(&[Stored], &mut [T]),
    ) -> Result<()> {
        let mut buffer = [Stored::zeroed(); CHUNK];
        for (index, chunk) in out.chunks_mut(CHUNK).enumerate() {
            let stored = &mut buffer[..chunk.len()];
            self.read(tensor, first + index * CHUNK, stored)?;
            convert(stored, chunk);
        }
        Ok(())
    }
}

fn refuse_lfs_pointer(file: &File, path: &Path) -> Result<()> {
    let mut start = [0; 8];
    if file.read_exact_at(&mut start, 0).is_ok() && &start == b"version " {
        let cause = format!("{} is a Git LFS pointer, not the weights", path.display());
        return Err(Diagnostic::new(cause, "run `git lfs pull` in its folder"));
    }
    Ok(())
}
