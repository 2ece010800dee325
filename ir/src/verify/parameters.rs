//! Parameters, and their places in the groups.

use std::collections::BTreeSet;

use super::fault::{Checked, ensure, find, reject};
use super::ranges::{Span, clash};
use super::weights::resident;
use crate::op::{RouterTopK, Scheme};
use crate::plan::{Group, Member, Origin, Parameter, Role, Storage};
use crate::{ALIGNMENT, DType, Extent, Plan, Type};

/// A dense parameter, or one part of a 4-bit one.
#[derive(Clone, Copy, Debug)]
pub(super) struct Piece {
    pub parameter: usize,
    /// In elements of the whole group.
    pub span: Span,
    pub ty: Type,
}

/// Each group's pieces, ascending.
pub(super) fn check(plan: &Plan) -> Checked<Vec<Vec<Piece>>> {
    let mut pieces = vec![Vec::new(); plan.groups.len()];
    let (mut names, trains) = (BTreeSet::new(), plan.trains());
    for (index, parameter) in plan.parameters.iter().enumerate() {
        for name in [&parameter.name].into_iter().chain(&parameter.aliases) {
            ensure!(names.insert(name), Parameters, "two parameters are called {name}");
        }
        let parts =
            parts(plan, parameter, trains).map_err(|fault| fault.within(format!("parameter {}", parameter.name)))?;
        for (member, span, ty) in parts {
            pieces[member.group.0].push(Piece { parameter: index, span, ty });
        }
    }
    for pieces in &mut pieces {
        pieces.sort_unstable_by_key(|piece| piece.span.start);
        if let Some((first, second)) = clash(pieces, |piece| (piece.span, true)) {
            let [first, second] = [first, second].map(|piece| &plan.parameters[piece.parameter].name);
            reject!(Parameters, "{first} and {second} overlap");
        }
    }
    Ok(pieces)
}

type Placed = (Member, Span, Type);

fn parts(plan: &Plan, parameter: &Parameter, trains: bool) -> Checked<Vec<Placed>> {
    let shape = &parameter.shape;
    let Some(&cols) = shape.last().filter(|_| !shape.contains(&0)) else {
        reject!(Parameters, "the shape is {shape:?}");
    };
    if let Some(experts) = parameter.experts() {
        let dimensions = if parameter.name.ends_with(".bias") { 2 } else { 3 };
        ensure!(
            shape.len() == dimensions && experts <= RouterTopK::MAX_EXPERTS,
            Parameters,
            "no stack has the shape {shape:?}"
        );
    }
    added_rows(plan, parameter)?;
    match parameter.storage {
        Storage::Dense(member) => {
            ensure!(!parameter.stored_as.transposed, Parameters, "only a 4-bit weight is transposed as it loads");
            let &Group { dtype, role, .. } = find(&plan.groups, member.group.0, "group")?;
            let frozen = if role == Role::Tables { role } else { Role::Frozen };
            let mut role = if parameter.trainable && trains { Role::Trainable } else { frozen };
            if let Origin::RopeTable { frequencies, .. } = &parameter.origin {
                let fits = shape.len() == 2 && cols == 2 * frequencies.len();
                ensure!(fits, Parameters, "{} frequencies do not fill the shape {shape:?}", frequencies.len());
            }
            if parameter.origin.is_constant() {
                ensure!(
                    dtype == DType::F32 && !parameter.trainable,
                    Parameters,
                    "computed tables must be f32 constants"
                );
                role = Role::Constants;
            }
            Ok(vec![part(plan, member, role, Type::matrix(dtype, parameter.elements() / cols, cols))?])
        }
        Storage::Quantized { weight, ref parts } => {
            let loaded = !parameter.trainable && parameter.origin == Origin::Checkpoint;
            ensure!(loaded, Parameters, "only a frozen weight from the checkpoint can be 4-bit");
            ensure!(Scheme::BLOCKS.contains(&weight.scheme.block), Parameters, "no block has {}", weight.scheme.block);
            let coded = [weight.matrices, weight.rows, weight.cols];
            let stacked = if parameter.experts().is_some() { shape.clone() } else { [&[1], &shape[..]].concat() };
            ensure!(stacked == coded, Parameters, "the shape is {shape:?}, and the codes are of {coded:?}");
            let (has, needs) = (parts.len(), weight.operands());
            ensure!(has == needs, Parameters, "it has {has} parts, and {} has {needs}", weight.scheme);
            let placed =
                parts.iter().zip(weight.parts()).map(|(member, (own, ty))| part(plan, *member, Role::Part(own), ty));
            let placed = placed.collect::<Checked<Vec<_>>>()?;
            let mut blocked = Vec::new();
            for (part, format) in placed.iter().zip(weight.scheme.parts()) {
                match format.per_block {
                    Some(each) => blocked.push((*part, each)),
                    None => resident(plan, &plan.groups[part.0.group.0])?,
                }
            }
            blocked.windows(2).try_for_each(|pair| same_shards(plan, [pair[0], pair[1]]))?;
            Ok(placed)
        }
    }
}

/// The loader places the added tokens' rows by these shapes.
fn added_rows(plan: &Plan, parameter: &Parameter) -> Checked {
    let (added, shape) = (&plan.model.added, &parameter.shape[..]);
    let (count, first) = (added.trained_count(), added.new_rows.start);
    if let Some(stored) = &parameter.stored_as.grown_from {
        let wide_enough = match (&stored[..], shape) {
            ([_], [_]) => true,
            (&[_, old], &[_, cols]) if parameter.trainable => cols == old,
            (&[_, old], &[_, cols]) => old > 0 && cols >= old.saturating_add(count),
            _ => false,
        };
        let grown = wide_enough && stored[0] == added.stored_rows && shape[0] == added.vocabulary();
        let dense = matches!(parameter.storage, Storage::Dense(_));
        ensure!(grown && dense, Parameters, "the added tokens do not grow {stored:?} to {shape:?}");
        let follows = added.new_rows.is_empty() || (1..=stored[0]).contains(&first);
        ensure!(count > 0 && follows, Parameters, "the new rows do not follow the old");
        let old = if added.new_rows.is_empty() { stored[0] } else { first };
        let ids = &added.unlearned;
        let are_old = ids.is_sorted_by(|a, b| a < b) && ids.last().is_none_or(|last| (*last as usize) < old);
        ensure!(are_old, Parameters, "the unlearned tokens are not distinct old ones, in order");
    }
    if let Origin::NewRows { table } = &parameter.origin {
        let table = plan.parameters.iter().find(|other| other.name == *table);
        let stored = table.and_then(|table| table.stored_as.grown_from.as_deref());
        let fits = matches!(stored, Some(&[_, cols]) if shape == [count, cols]);
        ensure!(fits, Parameters, "it is not the new rows of a table that has grown");
    }
    Ok(())
}

fn part(plan: &Plan, member: Member, role: Role, ty: Type) -> Checked<Placed> {
    let group = find(&plan.groups, member.group.0, "group")?;
    let fits = group.role == role && group.dtype == ty.dtype;
    ensure!(fits, Groups, "group {} is not for {} {}", group.name, ty.dtype, role.name());
    let span = Span::new(member.start, ty.elements(Extent::default()));
    let inside = span.end <= group.len && span.end < usize::MAX;
    ensure!(inside, Bounds, "it ends at element {} of {}, which has {}", span.end, group.name, group.len);
    let aligned = member.start.is_multiple_of(ALIGNMENT / ty.dtype.size());
    ensure!(aligned, Alignment, "it starts at element {} of {}", member.start, group.name);
    Ok((member, span, ty))
}

/// Each cut between shards must fall between the same two blocks in both parts, given their elements for a block.
fn same_shards(plan: &Plan, parts: [(Placed, usize); 2]) -> Checked {
    let sharded = parts.map(|((member, ..), _)| plan.groups[member.group.0].sharded);
    ensure!(sharded[0] == sharded[1], Parameters, "only some of its parts are sharded");
    let shards = if sharded[0] { plan.target.shards() } else { 1 };
    let parts = parts.map(|((member, span, _), each)| (span, plan.groups[member.group.0].len / shards, each));

    let first = parts.map(|(span, shard, _)| span.start / shard).into_iter().min().unwrap_or(0);
    let last = parts.map(|(span, shard, _)| (span.end - 1) / shard).into_iter().max().unwrap_or(0);
    for cut in first + 1..=last {
        let [a, b] = parts.map(|(span, shard, each)| {
            let at = (cut * shard).clamp(span.start, span.end);
            (at == span.end || (at - span.start).is_multiple_of(each)).then_some((at - span.start).div_ceil(each))
        });
        ensure!(a.is_some() && a == b, Parameters, "shard {cut} parts a block's codes from its scale");
    }
    Ok(())
}
