//! Matches a plan's parameters with the tensors of a file, leaving none of the language model's over on either side.

use std::collections::{BTreeMap, BTreeSet};

use ftc_formats::peft;
use ftc_formats::tensors::TensorInfo;
use ftc_ir::dialect::{Dialect, has_ending};
use ftc_ir::op::Scheme;
use ftc_ir::plan::{Origin, Parameter, Storage};
use ftc_ir::{Diagnostic, Plan, Result, nearest, units};

/// The ends of the names of tables that older checkpoints saved, and that `transformers` ignores in any model.
const BUFFERS: [&str; 2] = ["rotary_emb.inv_freq", "position_ids"];

/// How the names start of the modules that may lie beside the layers, but that the language model does not call.
const EXTRAS: [&str; 10] =
    ["mtp", "nextn", "v_head", "value_head", "score", "classifier", "vision", "visual", "audio", "mm_projector"];
/// A layer past the last that has this tensor is for multi-token prediction (MTP).
const MTP_TENSOR: &str = "eh_proj.weight";

/// How PEFT's name ends for the copy of a frozen table that it saves with an adapter, if that adapts or grows the table.
pub const TABLE_COPY: &str = "base_layer.weight";

/// For each parameter that the file holds, the names that it has there: several, if a tied weight is saved twice.
pub type Names = BTreeMap<String, Vec<String>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Model,
    /// A model that this plan has trained in full, so it has the added tokens' rows.
    Export,
    Adapter,
}

impl Kind {
    fn may_hold(self, parameter: &Parameter) -> bool {
        match self {
            Self::Model | Self::Export => parameter.origin.is_stored(),
            Self::Adapter => parameter.trainable,
        }
    }

    /// Modules and added tokens that train beside an adapter may start from the base model instead.
    fn must_hold(self, parameter: &Parameter) -> bool {
        self != Self::Adapter || !matches!(parameter.origin, Origin::Checkpoint | Origin::NewRows { .. })
    }

    pub fn spellings(self, dialect: &Dialect, parameter: &Parameter) -> Vec<String> {
        let names = std::iter::once(&parameter.name).chain(&parameter.aliases);
        match self {
            Self::Model | Self::Export => {
                // A checkpoint of the bare model, with no head, leaves the outermost module off its names.
                let bare =
                    names.clone().filter_map(|name| Some(name.split_once('.')?.1).filter(|rest| rest.contains('.')));
                let renamed = names.clone().map(|name| dialect.stored_name(name)).zip(names.clone());
                let renamed = renamed.filter_map(|(stored, name)| (stored != *name).then_some(stored));
                renamed.chain(names.cloned()).chain(bare.map(str::to_owned)).collect()
            }
            Self::Adapter => names.map(|name| peft::key(dialect, name)).collect(),
        }
    }

    fn ignores(self, dialect: &Dialect, name: &str) -> bool {
        match self {
            Self::Model | Self::Export => dialect.ignores(name) || BUFFERS.iter().any(|end| has_ending(name, end)),
            Self::Adapter => has_ending(name, TABLE_COPY),
        }
    }

    fn error(self, fault: String) -> Diagnostic {
        match self {
            Self::Model | Self::Export => Diagnostic::new(
                format!("the model's weights have {fault}"),
                "check that config.json and the weights belong to the same model",
            )
            .in_field("model.source"),
            Self::Adapter => Diagnostic::new(
                format!("the adapter has {fault}"),
                "use an adapter made for this model, with `targets` and `train_also` as in its adapter_config.json",
            )
            .in_field("adapter.init_from"),
        }
    }

    /// Also gives the tensors that lie outside the language model.
    pub fn resolve<'a>(
        self,
        dialect: &Dialect,
        parameters: &[Parameter],
        table: &'a BTreeMap<String, TensorInfo>,
    ) -> Result<(Names, Vec<&'a str>)> {
        let parameters = parameters.iter().filter(|parameter| self.may_hold(parameter));
        let known: BTreeSet<_> = parameters.clone().flat_map(|parameter| self.spellings(dialect, parameter)).collect();
        let surplus =
            table.keys().map(String::as_str).filter(|name| !known.contains(*name) && !self.ignores(dialect, name));
        let modules = Modules::new(parameters.clone(), &known, table);
        let (outside, unused): (Vec<_>, Vec<_>) = surplus
            .partition(|name| self != Self::Adapter && (dialect.never_calls(name) || modules.exclude(dialect, name)));
        let mut unused = unused.into_iter();
        let mut names = Names::new();
        for parameter in parameters {
            let spellings = self.spellings(dialect, parameter);
            let found: Vec<_> = spellings.iter().filter(|name| table.contains_key(*name)).cloned().collect();
            found.iter().try_for_each(|name| self.check_tensor(name, &table[name], parameter))?;
            if !found.is_empty() {
                names.insert(parameter.name.clone(), found);
            } else if self.must_hold(parameter) {
                let hint = nearest(&spellings[0], unused.chain(outside))
                    .map(|near| format!("; the nearest unused one is `{near}`"));
                return Err(self.error(format!("no tensor `{}`{}", spellings[0], hint.unwrap_or_default())));
            }
        }
        let Some(first) = unused.next() else { return Ok((names, outside)) };
        let others = Some(unused.count()).filter(|more| *more > 0).map(|more| format!(", and {more} more like it"));
        Err(self.error(format!("a tensor `{first}` that the plan has no use for{}", others.unwrap_or_default())))
    }

    fn check_tensor(self, name: &str, info: &TensorInfo, parameter: &Parameter) -> Result<()> {
        let planned =
            if let Storage::Quantized { weight, .. } = parameter.storage { Some(weight.scheme) } else { None };
        if let Some(stored) = info.four_bit {
            if planned.map_or(!info.is_readable(), |planned| planned != stored.scheme) {
                let wanted = planned.map_or("floats".to_owned(), |scheme| scheme.to_string());
                let cause = format!("the checkpoint holds `{name}` as {}, and the plan needs {wanted}", stored.scheme);
                let remedy = match stored.scheme {
                    Scheme::MXFP4 => "restore the `quantization_config` of the model's config.json".to_owned(),
                    scheme => format!("write `quantize: {}`, or name the unquantized model", scheme.setting()),
                };
                return Err(Diagnostic::new(cause, remedy).in_field("quantize"));
            }
        } else if planned == Some(Scheme::MXFP4) {
            let error = self.error(format!("`{name}` as floats, though config.json says that the experts are MXFP4"));
            return Err(error.with_remedy("write `quantize: Off`, or remove `quantization_config` from config.json"));
        } else if !info.is_readable() {
            let error = self.error(format!("the tensor `{name}` stored as {}", info.dtype));
            return Err(error.with_remedy("use weights stored as F32, BF16 or F16"));
        }
        let grown_from = parameter.stored_as.grown_from.as_ref().filter(|_| self == Self::Model);
        let mut shape = grown_from.unwrap_or(&parameter.shape).clone();
        if parameter.stored_as.transposed {
            shape.reverse();
        }
        if info.shape != shape {
            return Err(self.error(format!("the tensor `{name}` in shape {:?}, not {shape:?}", info.shape)));
        }
        Ok(())
    }
}

/// The modules of a plan's model, to tell another head from a sign that `config.json` describes another model.
struct Modules<'a> {
    all: BTreeSet<&'a str>,
    /// Those that hold the layers, such as `model`. It is the empty name if the checkpoint is of the bare model.
    bodies: BTreeSet<&'a str>,
    table: &'a BTreeMap<String, TensorInfo>,
}

/// The names of the modules that hold a tensor, the outermost first.
fn holders(name: &str) -> impl Iterator<Item = &str> {
    name.match_indices('.').map(|(at, _)| &name[..at])
}

impl<'a> Modules<'a> {
    fn new(
        parameters: impl Iterator<Item = &'a Parameter>,
        known: &'a BTreeSet<String>,
        table: &'a BTreeMap<String, TensorInfo>,
    ) -> Self {
        let nested = parameters.filter(|parameter| holders(&parameter.name).count() > 1);
        let mut bodies: BTreeSet<_> = nested.filter_map(|parameter| holders(&parameter.name).next()).collect();
        if !table.keys().filter_map(|name| holders(name).next()).any(|outermost| bodies.contains(outermost)) {
            bodies = BTreeSet::from([""]);
        }
        Self { all: known.iter().flat_map(|name| holders(name)).collect(), bodies, table }
    }

    /// Whether the model is whole without this tensor, which is none of its own.
    fn exclude(&self, dialect: &Dialect, name: &str) -> bool {
        let unknown = holders(name).find(|module| !self.all.contains(module)).unwrap_or(name);
        let holds_towers = |parent: &str| {
            dialect.language_model.as_ref().is_some_and(|own| parent.is_empty() || holders(own).any(|it| it == parent))
        };
        match unknown.rsplit_once('.').unwrap_or(("", unknown)) {
            (parent, _) if holds_towers(parent) => true,
            (parent, own) if self.bodies.contains(parent) => EXTRAS.iter().any(|start| own.starts_with(start)),
            ("", _) => true,
            _ => self.table.contains_key(&format!("{unknown}.{MTP_TENSOR}")),
        }
    }
}

/// Checks that a checkpoint with these tensors holds the plan's base model. Returns a warning that names the tensors
/// outside that model, such as a value head, if there are any and the model is not multimodal.
pub fn check_weights(plan: &Plan, table: &BTreeMap<String, TensorInfo>) -> Result<Option<Diagnostic>> {
    let (_, outside) = Kind::Model.resolve(&plan.model.dialect, &plan.tensors(), table)?;
    let dialect = &plan.model.dialect;
    let unexpected = outside.into_iter().filter(|name| dialect.language_model.is_none() && !dialect.never_calls(name));
    Ok(passed_over(&Vec::from_iter(unexpected)))
}

fn passed_over(tensors: &[&str]) -> Option<Diagnostic> {
    const MOST_NAMED: usize = 5;
    let named: Vec<_> = tensors.iter().take(MOST_NAMED).map(|name| format!("`{name}`")).collect();
    let more = if tensors.len() > MOST_NAMED { ", …" } else { "" };
    let count = units::plural(tensors.len(), "tensor");
    let cause = format!("the weights have {count} outside the language model: {}{more}", named.join(", "));
    let remedy =
        "ftc does not load or train such tensors, and copies them unchanged into a merged or fully trained model";
    (!tensors.is_empty()).then(|| Diagnostic::new(cause, remedy).in_field("model.source"))
}

#[cfg(test)]
mod tests {
    use ftc_formats::tensors::Dtype;
    use ftc_ir::plan::{GroupId, Member};

    use super::*;

    fn resolve(kind: Kind, tensors: &[(&str, usize)]) -> Result<Vec<String>> {
        let parameter = |name: &str, aliases: &[&str], origin, trainable| Parameter {
            name: name.to_owned(),
            aliases: aliases.iter().map(|alias| (*alias).to_owned()).collect(),
            stored_as: Default::default(),
            shape: vec![2],
            origin,
            trainable,
            storage: Storage::Dense(Member { group: GroupId(0), start: 0 }),
        };
        let parameters = [
            parameter("model.embed.weight", &["lm_head.weight"], Origin::Checkpoint, true),
            parameter("model.up.weight", &[], Origin::Checkpoint, false),
            parameter("model.up.lora_B.weight", &[], Origin::Zeros, true),
        ];
        let info = |len: usize| TensorInfo::new(vec![len], Dtype::F32);
        let table = tensors.iter().map(|(name, len)| ((*name).to_owned(), info(*len))).collect();
        let dialect = Dialect { ignored: vec!["attn.bias".to_owned()], ..Dialect::default() };
        Ok(kind.resolve(&dialect, &parameters, &table)?.0.into_values().flatten().collect())
    }

    #[test]
    fn tensors_are_found_under_an_alias_or_without_the_prefix() {
        let tensors = [("lm_head.weight", 2), ("up.weight", 2), ("h.0.attn.bias", 9), ("position_ids", 9)];
        assert_eq!(resolve(Kind::Model, &tensors).unwrap(), ["lm_head.weight", "up.weight"]);
    }

    #[test]
    fn a_missing_misshapen_or_surplus_tensor_is_named() {
        let cause =
            |rest: &[(&str, usize)]| resolve(Kind::Model, &[&[("embed.weight", 2)], rest].concat()).unwrap_err();
        assert!(
            cause(&[("model.upp.weight", 2)])
                .cause
                .ends_with("`model.up.weight`; the nearest unused one is `model.upp.weight`")
        );
        assert!(cause(&[("up.weight", 3)]).cause.ends_with("`up.weight` in shape [3], not [2]"));
        assert!(
            cause(&[("up.weight", 2), ("c_attn.bias", 2)]).cause.contains("`c_attn.bias` that the plan has no use")
        );
    }

    #[test]
    fn only_tensors_outside_the_language_model_are_passed_over() {
        let with = |prefix: &str, extra: &[&str]| {
            let own = ["embed.weight", "up.weight"].map(|name| format!("{prefix}{name}"));
            let names = own.iter().map(String::as_str).chain(extra.iter().copied());
            resolve(Kind::Model, &Vec::from_iter(names.map(|name| (name, 2)))).map(|found| assert_eq!(found, own))
        };
        for outside in ["v_head.summary.bias", "score.weight", "mtp.layers.0.up.weight", "model.mtp_layers.0.weight"] {
            assert_eq!(with("model.", &[outside]), Ok(()));
        }
        assert_eq!(with("model.", &["reward.weight"]), Ok(()));
        assert_eq!(with("", &["score.weight"]), Ok(()));
        assert_eq!(with("model.", &["model.up.2.eh_proj.weight", "model.up.2.norm.weight"]), Ok(()));
        for inside in ["lm_head.bias", "model.up.bias", "model.norm.weight", "model.up.2.norm.weight"] {
            assert!(with("model.", &[inside]).unwrap_err().cause.contains(inside));
        }
        assert!(with("", &["norm.weight"]).is_err());
        assert_eq!(passed_over(&[]), None);
        assert!(
            passed_over(&["a.b", "a.c"]).unwrap().cause.ends_with("2 tensors outside the language model: `a.b`, `a.c`")
        );
    }

    #[test]
    fn an_adapter_holds_every_factor_and_nothing_frozen() {
        let factor = ("base_model.model.model.up.lora_B.weight", 2);
        assert_eq!(resolve(Kind::Adapter, &[factor]).unwrap(), [factor.0]);
        assert!(resolve(Kind::Adapter, &[]).unwrap_err().cause.contains(factor.0));
        let frozen = ("base_model.model.model.up.weight", 2);
        assert!(resolve(Kind::Adapter, &[factor, frozen]).unwrap_err().cause.contains(frozen.0));
    }
}
