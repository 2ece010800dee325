use super::activations::{ACTIVATIONS, SILU};
use super::*;

fn value(formula: &Formula, inputs: &[f64]) -> f64 {
    formula.evaluate(inputs).next().unwrap()
}

#[test]
fn derived_gradients_match_finite_differences() {
    let smooth = Unary::ALL.into_iter().filter(|function| ![Unary::Step, Unary::Detach].contains(function));
    let formulas = smooth
        .map(|function| Formula::new(format!("{function:?}"), |[a, b]| [(a * b).unary(function)]))
        .chain(Binary::ALL.map(|function| Formula::new(format!("{function:?}"), |[a, b]| [a.binary(function, b)])))
        .chain(ACTIVATIONS.iter().map(|activation| activation.gated()));
    for formula in formulas {
        let gradient = formula.gradient(&[0, 1]);
        assert_eq!((gradient.formula.check(), &gradient.of[..]), (Ok(()), &[0, 1][..]));
        for at in [[0.3, 1.7], [2.1, 0.4], [-1.2, -0.6]] {
            let known = [3.0, at[0], at[1], value(&formula, &at)];
            let operands = Vec::from_iter(gradient.reads.iter().map(|read| known[*read]));
            for (input, derived) in gradient.formula.evaluate(&operands).enumerate() {
                let moved = |step| value(&formula, &[0, 1].map(|own| at[own] + if own == input { step } else { 0.0 }));
                let measured = 3.0 * (moved(1e-5) - moved(-1e-5)) / 2e-5;
                assert!((derived - measured).abs() < 1e-6, "{} at {at:?}: {derived}, not {measured}", formula.name);
            }
        }
    }
}

#[test]
fn a_gradient_reads_only_what_it_needs() {
    let reads = |formula: Formula, wanted: &[usize]| formula.gradient(wanted).reads;
    assert_eq!(reads(Formula::new("relu", |[x]| [x.relu()]), &[0]), [0, 2]);
    assert_eq!(reads(SILU.gated(), &[0, 1]), [0, 1, 2]);
    assert_eq!(reads(SILU.gated(), &[1]), [0, 1]);
    assert_eq!(Formula::new("ratio", |[a, b]| [a / b.detach()]).gradient(&[0, 1]).of, [0]);
    assert_eq!(Formula::new("scale", |[x]| [2.5 * x]).gradient(&[0]).formula.as_scale(), Some(2.5.into()));
}

#[test]
fn activations_have_the_values_that_pytorch_gives() {
    let wanted = [-0.100_210_80, -0.100_428_42, 0.0, 0.0, -0.273_638_28];
    assert_eq!(ACTIVATIONS.len(), wanted.len());
    for (activation, wanted) in ACTIVATIONS.iter().zip(wanted) {
        assert!((value(&activation.formula(), &[-1.5]) - wanted).abs() < 1e-7, "{}", activation.name);
    }
}

#[test]
fn a_formula_that_a_kernel_could_not_run_is_refused() {
    let sound = SILU.formula();
    let spoiled = [
        Formula { inputs: 0, ..sound.clone() },
        Formula { inputs: usize::MAX, ..sound.clone() },
        Formula { results: vec![3], ..sound.clone() },
        Formula { operations: vec![Operation::Unary(Unary::Exp, 1); 2], ..sound.clone() },
        Formula { operations: vec![Operation::Unary(Unary::Exp, 0); Formula::MAX_VALUES], ..sound.clone() },
    ];
    assert!(sound.check().is_ok() && spoiled.iter().all(|formula| formula.check().is_err()));
}
