//! A formula as CUDA source, over the primitives of `formula.cuh`.

use ftc_ir::formula::{Formula, Operation};

/// Defines `INPUTS`, `RESULTS` and `formula`. The formula's name is left out, as a plan may hold any text there.
pub(super) fn source(formula: &Formula) -> String {
    let inputs = (0..formula.inputs).map(|input| (input, format!("in[{input}]")));
    let operations = formula.numbered().map(|(value, operation)| match operation {
        Operation::Constant(constant) => (value, format!("__uint_as_float({:#x}u)", constant.0.to_bits())),
        Operation::Unary(function, x) => (value, format!("{function:?}(v{x})")),
        Operation::Binary(function, a, b) => (value, format!("{function:?}(v{a}, v{b})")),
    });
    let line = |(value, text): (usize, String)| format!("    [[maybe_unused]] const float v{value} = {text};\n");
    format!(
        "constexpr int INPUTS = {}, RESULTS = {};\nINLINE Vec<RESULTS> formula(Vec<INPUTS> in) {{\n{}    return {{{}}};\n}}\n",
        formula.inputs,
        formula.results.len(),
        String::from_iter(inputs.chain(operations).map(line)),
        Vec::from_iter(formula.results.iter().map(|result| format!("v{result}"))).join(", "),
    )
}
