//! What is asked of every back end, over the cases of one row.

use ftc_ir::op::{MatMul, Op};
use ftc_reference::BadIndex;
use ftc_reference::{Array, Matrix};

use crate::case::Case;
use crate::runner::BackEnd;
use crate::tolerance::{self, Noise};

/// Tries every trial on every back end before failing, since the pattern of failures points to their cause.
fn on_every_back_end<T>(
    mut back_ends: Vec<BackEnd>,
    trials: impl Iterator<Item = (Case, T)>,
    check: impl Fn(&mut BackEnd, &Case, &T) -> Result<(), String>,
) {
    let (mut count, mut failures) = (0, vec![]);
    for (case, expectation) in trials {
        for back_end in back_ends.iter_mut().filter(|back_end| back_end.runners[0].suits(&case)) {
            count += 1;
            let failure = check(back_end, &case, &expectation).err();
            failures.extend(failure.map(|failure| format!("{}: {case}:\n    {failure}", back_end.name)));
        }
    }
    assert!(count > 0, "no case suits this check");
    assert!(
        failures.is_empty(),
        "{} of {count} failed:\n{}",
        failures.len(),
        failures[..failures.len().min(12)].join("\n")
    );
}

fn refused(_: BadIndex) -> String {
    "good indices were refused".to_owned()
}

/// The cases that are cheap enough to run in many variations.
fn small(cases: &[Case]) -> impl Iterator<Item = &Case> {
    cases.iter().filter(|case| case.inputs.iter().map(|input| input.rows() * input.cols()).sum::<usize>() < 10_000)
}

pub fn matches_the_reference(back_ends: Vec<BackEnd>, cases: &[Case], noise: Noise) {
    on_every_back_end(
        back_ends,
        cases.iter().map(|case| (case.clone(), case.unrounded())),
        |back_end, case, wanted| {
            let found = back_end.run(case).map_err(refused)?;
            assert_eq!(found.len(), wanted.len());
            for output in 0..found.len() {
                let partial_stores = back_end.runners[0].partial_stores(case, output);
                tolerance::check(noise(case, output), output, partial_stores, &found[output], &wanted[output])?;
            }
            match (1..back_end.runners.len()).find(|&setup| back_end.run_on(setup, case).as_ref() != Ok(&found)) {
                Some(setup) => Err(format!("set-ups 0 and {setup} give different bits")),
                None => Ok(()),
            }
        },
    );
}

/// A step that is not finite must be seen to be, so no maximum, clamp or shortcut may swallow a NaN. A kernel may spread
/// one further than the reference does, but must leave none behind for the next launch.
pub fn spreads_nan(back_ends: Vec<BackEnd>, cases: &[Case]) {
    let trials = small(cases).flat_map(|clean| {
        let floats = (0..clean.inputs.len()).filter(|&input| clean.types[input].dtype.is_float());
        floats.filter(|&input| !clean.inputs[input].bytes().is_empty()).map(move |input| {
            let case = clean.edited(input, |values| values[values.len() / 2] = f32::NAN);
            let wanted = case.unrounded();
            (case, (input, wanted, clean))
        })
    });
    let has_nan = |results: &[Matrix]| results.iter().flat_map(Matrix::values).any(|value| value.is_nan());
    on_every_back_end(
        back_ends,
        trials.filter(|(_, (_, wanted, _))| has_nan(wanted)),
        |back_end, case, (input, wanted, clean)| {
            for (output, (found, wanted)) in back_end.run(case).map_err(refused)?.iter().zip(wanted).enumerate() {
                if !found.dtype().is_float() {
                    continue;
                }
                let lost = |(found, wanted): (&f32, &f64)| wanted.is_nan() && !found.is_nan();
                if let Some(element) = found.to_f32().iter().zip(wanted.values()).position(lost) {
                    return Err(format!(
                        "a NaN in operand {input} does not reach element {element} of result {output}"
                    ));
                }
            }
            if back_end
                .run(clean)
                .map_err(refused)?
                .iter()
                .filter(|result| result.dtype().is_float())
                .flat_map(Array::to_f32)
                .any(f32::is_nan)
            {
                return Err(format!("a NaN in operand {input} reaches the next launch"));
            }
            Ok(())
        },
    );
}

/// The op follows its first index operand; a second holds dropout keys, which may be anything.
/// `first_bad` gives the least index that a row must not hold.
pub fn refuses_bad_indices(back_ends: Vec<BackEnd>, cases: &[Case], first_bad: impl Fn(&Case, usize) -> usize + Copy) {
    let trials = small(cases).flat_map(|good| {
        let input = good.types.iter().position(|ty| ty.dtype == ftc_ir::DType::Index).expect("an index operand");
        let count = good.inputs[input].rows();
        let rows = [0, count / 2, count.saturating_sub(1)].into_iter().filter(move |&row| row < count);
        rows.flat_map(move |row| {
            [first_bad(good, row) as u32, 1 << 31, u32::MAX].map(|index| {
                let (mut case, mut indices) = (good.clone(), good.inputs[input].indices().to_vec());
                indices[row] = index;
                case.inputs[input] = Array::from_indices(&indices);
                (case, (row, index))
            })
        })
    });
    on_every_back_end(back_ends, trials, |back_end, case, (row, index)| {
        match back_end.run_on(back_end.runners.len() - 1, case) {
            Ok(_) => Err(format!("index {index} in row {row} was accepted")),
            Err(BadIndex) => Ok(()),
        }
    });
}

/// The op follows its first routing table. Given that operand's number, `first_bad` gives the least entry that it must
/// not hold, and how many entries to spoil at a time.
pub fn refuses_bad_routes(back_ends: Vec<BackEnd>, cases: &[Case], first_bad: fn(&Case, usize) -> (usize, usize)) {
    let trials = small(cases).filter(|good| good.scalars.extent.tokens > 0).flat_map(|good| {
        let input = good.types.iter().position(|ty| ty.dtype == ftc_ir::DType::Route).expect("a routing table");
        let table = &good.inputs[input];
        let (first_bad, width) = first_bad(good, input);
        let last = table.indices().len() / width - 1;
        [(0, u32::MAX), (last / 2, first_bad as u32), (last, first_bad as u32)].map(|(place, entry)| {
            let (mut case, mut entries) = (good.clone(), table.indices().to_vec());
            entries[place * width..][..width].fill(entry);
            case.inputs[input] = Array::from_routes(table.rows(), table.cols(), &entries);
            (case, (place, entry))
        })
    });
    on_every_back_end(back_ends, trials, |back_end, case, (place, entry)| {
        match back_end.run_on(back_end.runners.len() - 1, case) {
            Ok(_) => Err(format!("{entry} in place {place} was accepted")),
            Err(BadIndex) => Ok(()),
        }
    });
}

/// A record cannot have started before its pass.
pub fn past_its_row(_: &Case, row: usize) -> usize {
    row + 1
}

/// For indices into the rows of this operand.
pub fn past_operand(input: usize) -> impl Fn(&Case, usize) -> usize + Copy {
    move |case, _| case.inputs[input].rows()
}

/// Recomputation may run a product without its siblings, and must get the same bits.
pub fn keeps_products_apart(back_ends: Vec<BackEnd>, cases: &[Case]) {
    let trials = cases.iter().filter_map(|case| {
        let Op::MatMul(MatMul { products }) = &case.op else { return None };
        let mut rest = case.clone();
        let alone = products.iter().map(|product| Case {
            op: product.clone().into(),
            types: rest.types.drain(..product.operands()).collect(),
            inputs: rest.inputs.drain(..product.operands()).collect(),
            ..*case
        });
        (products.len() > 1).then(|| (case.clone(), alone.collect::<Vec<_>>()))
    });
    on_every_back_end(back_ends, trials, |back_end, case, alone| {
        let together = back_end.run(case).map_err(refused)?;
        match alone.iter().zip(together).position(|(alone, together)| back_end.run(alone) != Ok(vec![together])) {
            Some(product) => Err(format!("product {product} has other bits when it is alone")),
            None => Ok(()),
        }
    });
}
