//! The trained model as one GGUF file.

use std::path::Path;

use bytemuck::{cast_slice, pod_collect_to_vec};
use ftc_formats::gguf::{self, Architecture, Encoding, GgufWriter, Metadata, Tensor};
use ftc_formats::owned;
use ftc_formats::text::TextCodec;
use ftc_ir::shape::Shape;
use ftc_ir::{DType, Diagnostic, Result, Verified};

use super::{Merge, MergeOptions, modelfile};
use crate::event::{Event, Observer};
use crate::export::{self, Kind, Staging};
use crate::load::EffectiveWeights;

/// The type of the matrices in a GGUF file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Gguf {
    /// IEEE half precision.
    F16,
    /// The type that most models are trained in.
    Bf16,
    /// Eight bits, with a scale for each 32 weights.
    Q8_0,
}

impl std::str::FromStr for Gguf {
    type Err = Diagnostic;

    fn from_str(name: &str) -> Result<Self> {
        match name.to_lowercase().as_str() {
            "f16" => Ok(Self::F16),
            "bf16" => Ok(Self::Bf16),
            "q8_0" => Ok(Self::Q8_0),
            _ => Err(Diagnostic::new(
                format!("ftc writes no GGUF of type `{name}`"),
                "choose f16, bf16 or q8_0; `llama-quantize` makes smaller types of a bf16 file",
            )),
        }
    }
}

impl Gguf {
    const fn encoding(self, shape: &[usize]) -> Encoding {
        match (self, shape) {
            (_, [] | [_]) => Encoding::F32,
            (Self::Bf16, _) => Encoding::Bf16,
            (Self::Q8_0, [.., cols]) if cols.is_multiple_of(Encoding::BLOCK) => Encoding::Q8,
            (Self::F16 | Self::Q8_0, _) => Encoding::F16,
        }
    }
}

fn check_free(file: &Path, overwrite: bool) -> Result<()> {
    let place = file.display();
    if file.extension().is_none_or(|ending| ending != "gguf") {
        Err(Diagnostic::new(format!("{place} is not named as a GGUF file"), "end its name with `.gguf`"))
    } else if file.symlink_metadata().is_ok() && (file.is_symlink() || !gguf::is_gguf(file)) {
        Err(Diagnostic::new(format!("{place} exists, and is no GGUF file to replace"), "choose another name"))
    } else if file.exists() && !overwrite {
        Err(Diagnostic::new(format!("{place} exists"), "replace it with `--overwrite`, or choose another name"))
    } else {
        Ok(())
    }
}

/// Merges what the plan's run has trained into `file`, which appears only once it has been read back.
pub fn merge_to_gguf(
    (plan, root, shape): (&Verified, &Path, &Shape),
    (file, kind): (&Path, Gguf),
    options: &MergeOptions,
    observer: Observer,
) -> Result<()> {
    if options.f32 || options.shard_bytes != MergeOptions::default().shard_bytes {
        let cause = "a GGUF is one file, of the type that `--gguf` gives";
        return Err(Diagnostic::new(cause, "leave out `--f32` and `--shard-size`"));
    }
    let architecture = Architecture::of(shape)?;
    check_free(file, options.overwrite)?;
    export::check_place(plan, root, &export::resolved(file)?)?;
    let merge = Merge::open(plan, root, options, observer)?;
    let staging = Staging::beside(file, Kind::MERGE)?;
    let described = merge.describe(&staging.draft(), plan.model.precision)?;
    let codec = TextCodec::load(&described, root, None)?;

    let kept = merge.kept();
    let shapes = Vec::from_iter(kept.iter().map(|(_, tensor)| EffectiveWeights::shape(tensor)));
    let tensors = kept.iter().map(|(name, _)| architecture.tensor(name)).collect::<Result<Vec<_>>>()?;
    let down = tensors.iter().position(|tensor| tensor.name.ends_with("ffn_down.weight"));
    let widths =
        down.and_then(|at| shapes[at][..].try_into().ok()).ok_or_else(|| Diagnostic::bug("there is no MLP"))?;
    let mut metadata = Metadata::default();
    let constants = architecture.describe(widths, &mut metadata)?;
    metadata.set("general.file_type", kind.encoding(&[1, Encoding::BLOCK]).file_type());
    metadata.set("general.quantization_version", 2usize);
    let chats = codec.has_template() && plan.data.facts.as_ref().is_none_or(|facts| facts.chats);
    codec.describe_for_gguf(&described, (plan.model.vocabulary, &plan.model.added.tokens, chats), &mut metadata)?;

    let lengths = Vec::from_iter(constants.iter().map(|(_, values)| [values.len()]));
    let names = constants.iter().map(|(name, _)| *name).chain(tensors.iter().map(|tensor| tensor.name.as_str()));
    let all_shapes = lengths.iter().map(|shape| &shape[..]).chain(shapes.iter().map(Vec::as_slice));
    let table = Vec::from_iter(names.zip(all_shapes).map(|(name, shape)| (name, shape, kind.encoding(shape))));
    let mut writer = GgufWriter::create(&staging.file(), &metadata, &table)?;
    for (_, values) in constants {
        writer.write(cast_slice(values)).and_then(|()| writer.end_tensor())?;
    }
    merge.write_with(|stream| {
        for ((own, tensor), shape) in kept.iter().zip(&tensors).zip(&shapes) {
            let mut rows = Rows::new(tensor, kind.encoding(shape), shape);
            stream(*own, rows.source_type(), &mut |bytes| rows.push(bytes, &mut writer))?;
            writer.end_tensor()?;
        }
        Ok(())
    })?;
    writer.finish()?;

    // A large model takes long enough for a file to have been put there meanwhile.
    check_free(file, options.overwrite)?;
    owned::rename(&staging.file(), file)?;
    let name = file.file_name().unwrap_or_default().to_string_lossy();
    match codec.modelfile(&name, chats).and_then(|text| modelfile::write(file, &text)) {
        Ok(path) => observer(Event::Note(format!("for Ollama, run `ollama create NAME -f '{}'`", path.display()))),
        Err(error) => observer(Event::Warning(error.within("there is no Modelfile"))),
    }
    Ok(())
}

/// Turns a tensor's whole rows, as they are merged, into those of the file.
struct Rows<'a> {
    tensor: &'a Tensor,
    encoding: Encoding,
    row_bytes: usize,
    /// Encoded, and not yet a whole head.
    pending: Vec<u8>,
}

impl<'a> Rows<'a> {
    fn new(tensor: &'a Tensor, encoding: Encoding, shape: &[usize]) -> Self {
        Self { tensor, encoding, row_bytes: encoding.bytes(shape[1..].iter().product()), pending: Vec::new() }
    }

    const fn source_type(&self) -> DType {
        match self.encoding {
            Encoding::F32 | Encoding::Q8 => DType::F32,
            Encoding::F16 => DType::F16,
            Encoding::Bf16 => DType::Bf16,
        }
    }

    fn push(&mut self, bytes: &[u8], writer: &mut GgufWriter) -> Result<()> {
        let floats = || pod_collect_to_vec::<u8, f32>(bytes);
        match self.encoding {
            Encoding::Q8 => gguf::quantize(&floats(), &mut self.pending),
            Encoding::F32 if self.tensor.plus_one => {
                self.pending.extend(floats().into_iter().flat_map(|value| (value + 1.0).to_le_bytes()));
            }
            Encoding::F16 if bytes.as_chunks().0.iter().any(|bits| half::f16::from_le_bytes(*bits).is_infinite()) => {
                let cause = format!("`{}` has a weight that is too large for f16", self.tensor.name);
                return Err(Diagnostic::new(cause, "use `--gguf bf16`"));
            }
            Encoding::F32 | Encoding::F16 | Encoding::Bf16 => self.pending.extend(bytes),
        }
        let rows = self.tensor.interleaved_by.unwrap_or(1);
        let heads = self.pending.chunks_exact(rows * self.row_bytes);
        let whole = self.pending.len() - heads.remainder().len();
        for head in heads {
            let mut order = (0..rows).map(|row| row / 2 + row % 2 * (rows / 2));
            order.try_for_each(|row| writer.write(&head[row * self.row_bytes..][..self.row_bytes]))?;
        }
        self.pending.drain(..whole);
        Ok(())
    }
}
