//! Rules that fuse ops. Each keeps the real-valued result, and at most leaves out roundings.

use egg::Id;
use ftc_ir::Rows;
use ftc_ir::formula::Formula;
use ftc_ir::op::{
    AttentionGrad, AttentionRopeGrad, Cast, Dequantize, Dropout, HeadGrad, HeadLogProbs, HeadLoss, Layout, Map, MatMul,
    NormGrad, Op, Product, SftLossGrad, Start, Update,
};

use super::language::{Equalities, Expr, Kind, Node, Rule, View, rule};

pub(super) const FUSE_MAPS: &str = "fuse-maps";

pub(super) const CPU_RULES: &[Rule] =
    &[rule("decode-in-matmul", decode_in_matmul, "4-bit weights are decoded as they are packed, and never expanded")];

pub(super) const DECODE_IN_EXPERTS: &str = "decode-in-experts";

pub(super) const CUDA_RULES: &[Rule] = &[
    // cuBLASLt has no 4-bit operand, so a GPU decodes any other weight into the frame just before its use.
    rule(DECODE_IN_EXPERTS, decode_in_experts, "4-bit experts are decoded a tile at a time, and never expanded"),
    rule("rope-in-attention", rope_in_attention, "attention's gradient rotates `dq` and `dk` back as it stores them"),
];

pub(super) const RULES: &[Rule] = &[
    rule("mask-operand", mask_operand, "a product applies dropout as it reads its operand"),
    rule("mask-result", mask_result, "a product applies dropout to its own result"),
    rule("scale-in-matmul", scale_in_matmul, "a product scales its result as it stores it"),
    rule("bias-in-matmul", bias_in_matmul, "a product adds its bias as it stores its result"),
    rule("sum-products", sum_products, "a sum of products, such as a layer with its LoRA, is one deeper product"),
    rule("add-in-matmul", add_in_matmul, "a product adds the residual as it stores its result"),
    rule("add-in-norm", add_in_norm, "a norm's gradient adds the residual's"),
    rule(
        "head-with-loss",
        head_with_loss,
        "SFT's row weights are known beforehand, so each chunk's logits are made once",
    ),
    rule(FUSE_MAPS, fuse_maps, "a formula of another's result is one formula, with no tensor between them"),
    rule("cast-in-update", cast_in_update, "the optimizer writes the working copy as it writes the masters"),
];

/// The one product of a matmul. Siblings merge only after these rules.
fn product(node: &Node) -> Option<(&MatMul, &Product)> {
    let Op::MatMul(matmul) = node.op()? else { return None };
    let [product] = &matmul.products[..] else { return None };
    Some((matmul, product))
}

/// A product in `class` that starts from zero and passes `test`, with its operands. Decoding joins a product last, so
/// that every fusion has a rival that reads a decoded weight.
fn fresh_product<'a>(view: &View<'a>, class: Id, test: fn(&Product) -> bool) -> Option<(Product, &'a [Id])> {
    view.find(class, |node| {
        let (_, product) = product(node).filter(|(_, product)| product.start == Start::Zero && test(product))?;
        product.terms.iter().all(|term| term.quantized.is_none()).then(|| (product.clone(), &node.children[..]))
    })
}

fn formula(node: &Node) -> Option<&Formula> {
    if let Op::Map(Map(formula)) = node.op()? { Some(formula) } else { None }
}

/// The operands of an addition.
fn terms(node: &Node) -> Option<(Id, Id)> {
    formula(node)?.is_sum().then(|| (node.children[0], node.children[1]))
}

/// Both ways of taking the operands of an addition that broadcasts neither.
fn addends(view: &View, node: &Node) -> Option<[(Id, Id); 2]> {
    let (a, b) = terms(node).filter(|(a, b)| view.ty(*a) == view.ty(*b))?;
    Some([(a, b), (b, a)])
}

fn decode_in_matmul(view: &View, node: &Node) -> Option<Equalities> {
    let (matmul, original) = product(node)?;
    let dealt = matmul.split_operands(&node.children).next()?;
    let (mut fused, mut operands) =
        (original.clone(), dealt.start.into_iter().chain(dealt.bias).chain(dealt.spans).copied().collect::<Vec<_>>());
    for (term, old) in fused.terms.iter_mut().zip(dealt.terms()) {
        let mut rhs = old.rhs;
        let decoding = |inner: &'_ Node| {
            if let Op::Dequantize(Dequantize { weight, .. }) = inner.op()? { Some(*weight) } else { None }
        };
        if term.quantized.is_none()
            && term.layout != Layout::Tn
            && let Some((weight, parts)) = view.find(rhs[0], |inner| Some((decoding(inner)?, &inner.children[..])))
        {
            (term.quantized, rhs) = (Some(weight), parts);
        }
        operands.extend([old.lhs].into_iter().chain(rhs).chain(old.keys));
    }
    (fused != *original).then(|| Expr::op(fused, &operands))?.replaces()
}

fn decode_in_experts(view: &View, node: &Node) -> Option<Equalities> {
    product(node)?.1.grouped.then(|| decode_in_matmul(view, node))?
}

/// The dropout that `node` is, with its operand and keys.
fn dropout(node: &Node) -> Option<(Dropout, Id, Id)> {
    let &Op::Dropout(dropout) = node.op()? else { return None };
    Some((dropout, node.children[0], node.children[1]))
}

fn mask_operand(view: &View, node: &Node) -> Option<Equalities> {
    let (mut product, mut operands) = (product(node)?.1.clone(), node.children.clone());
    let [term] = &mut product.terms[..] else { return None };
    let lhs = operands.len() - term.operands();
    let masked = match (term.layout, term.dropout) {
        (Layout::Nt, None) => lhs,
        (Layout::Tn, None) => lhs + 1,
        (Layout::Nn, _) | (_, Some(_)) => return None,
    };
    let (dropout, x, keys) = view.find(operands[masked], dropout)?;
    (term.dropout, operands[masked]) = (Some(dropout), x);
    operands.push(keys);
    Expr::op(product, &operands).replaces()
}

fn mask_result(view: &View, node: &Node) -> Option<Equalities> {
    let (dropout, x, keys) = dropout(node)?;
    let lone_nn = |product: &Product| {
        !product.bias && matches!(product.terms[..], [term] if term.layout == Layout::Nn && term.dropout.is_none())
    };
    let (mut product, operands) = fresh_product(view, x, lone_nn)?;
    product.terms[0].dropout = Some(dropout);
    Expr::op(product, &[operands, &[keys]].concat()).replaces()
}

fn scale_in_matmul(view: &View, node: &Node) -> Option<Equalities> {
    let scale = formula(node)?.as_scale()?;
    let (product, operands) = fresh_product(view, node.children[0], |product| !product.bias && product.scale == 1.0)?;
    Expr::op(Product { scale, ..product }, operands).replaces()
}

fn bias_in_matmul(view: &View, node: &Node) -> Option<Equalities> {
    let (x, bias) = terms(node).filter(|(_, bias)| view.ty(*bias).is_some_and(|ty| ty.rows == Rows::Fixed(1)))?;
    let (product, operands) = fresh_product(view, x, |product| !product.bias && !product.wide && !product.grouped)?;
    Expr::op(Product { bias: true, ..product }, &[&[bias], operands].concat()).replaces()
}

fn sum_products(view: &View, node: &Node) -> Option<Equalities> {
    let [(a, b), _] = addends(view, node)?;
    let (mut first, first_operands) = fresh_product(view, a, |product| product.scale == 1.0)?;
    let (second, second_operands) = fresh_product(view, b, |product| product.scale == 1.0 && !product.bias)?;
    // Grouped products start with their spans, and only those over the same spans are one.
    let (spans, second_operands) = second_operands.split_at(usize::from(second.grouped));
    (first.grouped == second.grouped && spans.iter().all(|spans| view.same(*spans, first_operands[0]))).then_some(())?;
    (view.ty(*first_operands.get(spans.len())?)?.dtype == view.ty(*second_operands.first()?)?.dtype).then_some(())?;
    first.terms.extend(second.terms);
    Expr::op(first, &[first_operands, second_operands].concat()).replaces()
}

fn add_in_matmul(view: &View, node: &Node) -> Option<Equalities> {
    let fused = |(addend, x)| {
        let (product, operands) = fresh_product(view, x, |_| true)?;
        Some((None, Expr::op(Product { start: Start::Addend, ..product }, &[&[addend], operands].concat())))
    };
    let ways: Vec<_> = addends(view, node)?.into_iter().filter_map(fused).collect();
    (!ways.is_empty()).then_some(Equalities(ways))
}

fn add_in_norm(view: &View, node: &Node) -> Option<Equalities> {
    addends(view, node)?.into_iter().find_map(|(addend, x)| {
        view.find(x, |inner| {
            let &Op::NormGrad(NormGrad { norm, addend: false }) = inner.op()? else { return None };
            Expr::op(NormGrad { norm, addend: true }, &[&inner.children[..], &[addend]].concat()).replaces()
        })
    })
}

fn head_with_loss(view: &View, node: &Node) -> Option<Equalities> {
    let &Op::HeadGrad(HeadGrad { chunk, bias, cap, trains_weight }) = node.op()? else { return None };
    let (&[row_weights, lse], operands) = node.children.split_first_chunk()?;
    let scores = view.lookup(Kind::Op(HeadLogProbs { chunk, bias, cap }.into()), &operands[..3 + usize::from(bias)])?;
    let log_probs = view.lookup(Kind::Result(0), &[scores])?;
    let own_scores = view.same(log_probs, view.operands(row_weights, SftLossGrad)?[0])
        && view.same(lse, view.lookup(Kind::Result(1), &[scores])?);
    own_scores.then_some(())?;

    let fused = Expr::op(HeadLoss { chunk, bias, cap, trains_weight }, operands);
    let gradients = view.lookup(node.kind.clone(), &node.children)?;
    let mut equalities = vec![(Some(log_probs), fused.result(0))];
    if trains_weight {
        for output in 0..2 + usize::from(bias) {
            equalities.push((Some(view.lookup(Kind::Result(output), &[gradients])?), fused.result(output + 1)));
        }
    } else {
        equalities.push((None, fused.result(1)));
    }
    Some(Equalities(equalities))
}

fn rope_in_attention(view: &View, node: &Node) -> Option<Equalities> {
    let (Op::Rope(rope), &[dq, angles, positions]) = (node.op()?, &node.children[..]) else { return None };
    let gradients = view.find(dq, |inner| (inner.kind == Kind::Result(0)).then(|| inner.children[0]))?;
    let (op, operands) = view.find(gradients, |inner| match inner.op()? {
        &Op::AttentionGrad(AttentionGrad(op)) => Some((AttentionRopeGrad(op), &inner.children[..])),
        _ => None,
    })?;
    let fits =
        *rope == op.rope() && op.0.head_size <= AttentionRopeGrad::MAX_HEAD_SIZE && view.same(positions, operands[6]);
    let result = |output| view.lookup(Kind::Result(output), &[gradients]);
    let dk = view.lookup(node.kind.clone(), &[result(1).filter(|_| fits)?, angles, positions])?;

    let fused = Expr::op(op, &[&[angles], operands].concat());
    let others =
        (2..3 + usize::from(op.0.sinks)).filter_map(|output| Some((Some(result(output)?), fused.result(output))));
    Some(Equalities([(None, fused.result(0)), (Some(dk), fused.result(1))].into_iter().chain(others).collect()))
}

fn cast_in_update(view: &View, node: &Node) -> Option<Equalities> {
    let &Op::Cast(Cast(dtype)) = node.op()? else { return None };
    let state = view.find(node.children[0], |inner| (inner.kind == Kind::Result(0)).then(|| inner.children[0]))?;
    let (update, operands) = view.find(state, |inner| match inner.op()? {
        &Op::Update(update @ Update { working: None, .. }) => Some((update, &inner.children[..])),
        _ => None,
    })?;
    let fused = Expr::op(Update { working: Some(dtype), ..update }, operands);
    let moved = |output| Some((Some(view.lookup(Kind::Result(output), &[state])?), fused.result(output)));
    let working = Some((None, fused.result(update.states())));
    (0..update.states()).map(moved).chain([working]).collect::<Option<_>>().map(Equalities)
}

fn fuse_maps(view: &View, node: &Node) -> Option<Equalities> {
    // A scale of 1 is in its operand's class, and would fuse with itself without end.
    fn formula(node: &Node) -> Option<&Formula> {
        self::formula(node).filter(|formula| formula.as_scale() != Some(1.0.into()))
    }
    let outer = formula(node)?;
    let inline = |operand: &Id| {
        // A row that stands for every row would be computed again for each.
        let is_row = |class: &Id| view.ty(*class).is_some_and(|ty| ty.rows == Rows::Fixed(1));
        (!is_row(operand) || node.children.iter().all(is_row)).then_some(())?;
        // Sums are left to the products, which take them for nothing. Their long chains would fuse in too many ways.
        let fits = |inner: &&Formula| inner.results.len() == 1 && !inner.is_sum();
        let (inner, of_inner) = view.find(*operand, |inner| Some((formula(inner).filter(fits)?, &inner.children)))?;
        let mut operands = Vec::new();
        let mut number = |class: &Id| {
            operands.iter().position(|known| view.same(*known, *class)).unwrap_or_else(|| {
                operands.push(*class);
                operands.len() - 1
            })
        };
        let inner_inputs = Vec::from_iter(of_inner.iter().map(&mut number));
        let own =
            Vec::from_iter(node.children.iter().map(|class| (!view.same(*class, *operand)).then(|| number(class))));
        let fused = outer.after(&own, inner, &inner_inputs);
        fused.check().is_ok().then(|| Expr::op(fused, &operands))
    };
    let ways = Vec::from_iter(node.children.iter().filter_map(inline).map(|fused| (None, fused)));
    (!ways.is_empty()).then_some(Equalities(ways))
}
