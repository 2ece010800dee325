//! Holds the plan's types to format version 1, whose every op, variant and field `plan-v1.txt` lists.

use std::collections::BTreeSet;

use ftc_ir::{Plan, job, op, plan};
use serde_reflection::{ContainerFormat, Format, Named, Tracer, TracerConfig, VariantFormat};

fn spelled(format: &Format) -> String {
    match format {
        Format::TypeName(name) => name.clone(),
        Format::Option(inner) => format!("{}?", spelled(inner)),
        Format::Seq(item) => format!("[{}]", spelled(item)),
        Format::TupleArray { content, size } => format!("[{}; {size}]", spelled(content)),
        Format::Map { key, value } => format!("{{{}: {}}}", spelled(key), spelled(value)),
        Format::Tuple(items) => tuple(items),
        scalar => format!("{scalar:?}").to_lowercase(),
    }
}

fn tuple(items: &[Format]) -> String {
    format!("({})", Vec::from_iter(items.iter().map(spelled)).join(", "))
}

/// Sorted, as their order means nothing in JSON.
fn fields(fields: &[Named<Format>]) -> String {
    let mut fields = Vec::from_iter(fields.iter().map(|field| format!("{}: {}", field.name, spelled(&field.value))));
    fields.sort();
    format!(" {{ {} }}", fields.join(", "))
}

/// What follows the type's name: once for a struct, and for each variant of an enum.
fn forms(container: &ContainerFormat) -> Vec<String> {
    let variant = |Named { name, value }: &Named<VariantFormat>| match value {
        VariantFormat::Unit => format!("::{name}"),
        VariantFormat::NewType(inner) => format!("::{name}({})", spelled(inner)),
        VariantFormat::Tuple(items) => format!("::{name}{}", tuple(items)),
        VariantFormat::Struct(named) => format!("::{name}{}", fields(named)),
        VariantFormat::Variable(_) => unreachable!("a registry has no unknowns"),
    };
    match container {
        ContainerFormat::UnitStruct => vec![String::new()],
        ContainerFormat::NewTypeStruct(inner) => vec![format!("({})", spelled(inner))],
        ContainerFormat::TupleStruct(items) => vec![tuple(items)],
        ContainerFormat::Struct(named) => vec![fields(named)],
        ContainerFormat::Enum(variants) => variants.values().map(variant).collect(),
    }
}

fn schema() -> BTreeSet<String> {
    let mut tracer = Tracer::new(TracerConfig::default().is_human_readable(true));
    macro_rules! trace {
        ($($name:ty),*) => { $(tracer.trace_simple_type::<$name>().unwrap();)* };
    }
    // The tracer finds structs itself, but takes each enum's variants only when asked, inner enums first.
    trace!(ftc_ir::DType, ftc_ir::Rows, plan::Port, plan::Space, plan::BufferKind, plan::Device, plan::Strategy);
    trace!(op::Layout, op::Start, op::Ranking, op::Activation, op::Pointwise, op::Codebook, op::Cached, op::Op);
    trace!(plan::Origin, plan::Storage, plan::Role, plan::Access, plan::Home, plan::Scope, plan::Transfer);
    trace!(job::ModelSource, job::Overlong, job::TrainOn, job::EvalRecords, job::Responses, job::Schedule);
    trace!(job::TextFiles, job::PromptFormat, job::Warmup, job::Duration, job::Cadence, plan::Command, Plan);
    let types = tracer.registry().expect("each enum of the plan is listed above");
    types.iter().flat_map(|(name, it)| forms(it).into_iter().map(move |form| format!("{name}{form}"))).collect()
}

#[test]
fn the_plan_keeps_all_that_version_1_has() {
    let mut schema = schema();
    let lost = Vec::from_iter(include_str!("plan-v1.txt").lines().filter(|line| !schema.remove(*line)));
    println!("Not in plan-v1.txt:\n{}", Vec::from_iter(schema).join("\n"));
    assert!(lost.is_empty(), "stored plans have {lost:#?}; see \"The plan\" in docs/architecture.md");
}
