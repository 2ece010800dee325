//! Each kind of block's typed graph: a row for each op, beside rails that show where its results go.

use ftc_ir::op::Quantized;
use ftc_ir::plan::{Access, Body, BodyId, Command, Home, Operand};
use ftc_ir::units::{bytes, plural};
use ftc_ir::{Extent, Plan, text};

use super::flow::{self, Node};
use super::markup::{Html, html};
use super::tables::{colour, rule_links, typed};
use crate::numbered::gather;

/// As in the style sheet, whose rows must be as tall as the rails expect.
const LINE: usize = 17;
const PADDING: usize = 5;
const LANE: usize = 13;
const BEND: usize = 8;
/// Characters that fit on a line of each column.
const OP_WIDTH: usize = 23;
const RESULT_WIDTH: usize = 44;
const READS_WIDTH: usize = 52;
const RULES_WIDTH: usize = 27;

/// The bodies of a training pass's blocks, each with what it is called on. Of those that differ only in what they
/// keep, the most used stands for all.
fn representatives(plan: &Plan) -> Vec<(&Body, Vec<&str>)> {
    let mut called = Vec::<(BodyId, Vec<&str>)>::new();
    for command in &plan.programs.train.commands {
        let Command::Call(call) = command else { continue };
        match called.iter_mut().find(|(body, _)| *body == call.body) {
            Some((_, labels)) => labels.push(&call.label),
            None => called.push((call.body, vec![&call.label])),
        }
    }
    let stem = |body: &Body| body.name.split('[').next().map(str::to_owned);
    let mut chosen = Vec::<(&Body, Vec<&str>)>::new();
    for (body, labels) in called.into_iter().map(|(id, labels)| (&plan.bodies[id.0], labels)) {
        match chosen.iter_mut().find(|(known, _)| stem(known) == stem(body)) {
            Some(known) if known.1.len() <= labels.len() => *known = (body, labels),
            None if body.capacity != Extent::default() => chosen.push((body, labels)),
            _ => {}
        }
    }
    chosen
}

pub(super) fn all(plan: &Plan) -> Html {
    let bodies = representatives(plan);
    let first_layer = bodies.iter().position(|(body, _)| body.name.starts_with("layer"));
    let graph = |(number, (body, labels)): (usize, &(&Body, Vec<&str>))| {
        let mut labels = labels.clone();
        labels.sort_by_key(|label| (label.len(), *label));
        let names: Vec<_> =
            gather(labels.into_iter().map(|label| (label, ()))).into_iter().map(|set| set.name).collect();
        html!(
            "<details class='card'{}><summary><b>{}</b> <span class='dim'>{} · {}{}</span></summary>\n\
             {}</details>\n",
            (Some(number) == first_layer).then_some(" open"),
            body.name,
            names.join(", "),
            plural(body.instructions.len(), "op"),
            (body.frame_bytes > 0).then(|| format!(" · {} of temporaries", bytes(body.frame_bytes))),
            drawing(plan, body),
        )
    };
    html!(
        "<p class='lead'>The ops of a training pass in order, for up to {}. A line carries a result down to the ops \
         that take it, in the colour of its type; a ring is an activation that enters. Products joined by &amp; run \
         as one op, and a result in bold outlasts the call. Where layers differ in what they keep, the commonest is shown.</p>\n{}",
        text::extent(plan.programs.train.capacity),
        bodies.iter().enumerate().map(graph).collect::<Html>()
    )
}

fn drawing(plan: &Plan, body: &Body) -> Html {
    let nodes = flow::nodes(body);
    let (mut centres, mut rows, mut height) = (Vec::new(), Vec::new(), 0);
    for node in &nodes {
        centres.push((LANE / 2 + LANE * node.lane, height + PADDING + LINE / 2 + 1));
        let cells = cells(plan, body, node);
        let own = 2 * PADDING + LINE * cells.iter().map(Vec::len).max().unwrap_or(0);
        let cell = |lines: &Vec<Html>| {
            html!("<p>{}", Html::from_iter(lines.iter().map(|line| html!("<span>{}</span>", line))))
        };
        rows.push(html!("<div style='height:{}px'>{}</div>\n", own, cells.iter().map(cell).collect::<Html>()));
        height += own;
    }
    let shade = |node: &Node| node.results.first().map_or("slate", |result| colour(body.variables[*result].ty.dtype));
    let (mut edges, mut dots) = (Vec::new(), Vec::new());
    for (node, &(x, y)) in nodes.iter().zip(&centres) {
        edges.extend(node.sources.iter().map(|source| {
            let (from, top) = centres[*source];
            let turn = if x > from { from + BEND } else { from.saturating_sub(BEND) };
            let rest =
                if from == x { html!("{}", y) } else { html!("{}Q{} {} {} {}H{}", y - BEND, from, y, turn, y, x) };
            html!("<path class='{}' d='M{} {}V{}'/>", shade(&nodes[*source]), from, top, rest)
        }));
        let ring = node.op.is_none().then_some(" ring");
        dots.push(html!("<circle class='{}{}' cx='{}' cy='{}' r='4'/>", shade(node), ring, x, y));
    }
    let width = LANE * nodes.iter().map(|node| node.lane + 1).max().unwrap_or(1).max(3);
    html!(
        "<div class='graph'><svg width='{}' height='{}' aria-hidden='true'>{}{}</svg><div>\n\
         <div class='head'><p>Op<p>Result<p>Also reads<p>Rules</div>{}</div></div>",
        width,
        height,
        edges.into_iter().collect::<Html>(),
        dots.into_iter().collect::<Html>(),
        rows.into_iter().collect::<Html>(),
    )
}

/// A name and a type, on two lines if one is too short.
fn variable(body: &Body, (operand, packed): (Operand, Option<Quantized>), width: usize) -> Vec<Html> {
    let known = &body.variables[operand];
    let (name, ty) = match packed {
        Some(weight) => (
            known.name.strip_suffix(".codes").unwrap_or(&known.name),
            format!("{}[{}, {}]", weight.scheme, weight.rows.saturating_mul(weight.matrices), weight.cols),
        ),
        None => (&*known.name, known.ty.to_string()),
    };
    let fits = name.chars().count() + 1 + ty.chars().count() <= width;
    let leaves = matches!(known.home, Home::Slot(Access::Write | Access::Update));
    let (name, ty) = (if leaves { html!("<b>{}</b>", name) } else { html!("{}", name) }, typed(known.ty.dtype, &ty));
    if fits { vec![html!("{} {}", name, ty)] } else { vec![name, html!("&emsp;{}", ty)] }
}

/// Breaks words into lines of at most `width` characters.
fn wrap<T: AsRef<str>>(words: &[T], width: usize) -> impl Iterator<Item = &[T]> {
    let mut used = None;
    words.chunk_by(move |last, next| {
        let [last, next] = [last, next].map(|word| word.as_ref().chars().count());
        used = Some(used.unwrap_or(last) + 1 + next).filter(|used| *used <= width);
        used.is_some()
    })
}

/// The lines of each column. They are broken here and not by the browser, so that the rails know each row's height.
fn cells(plan: &Plan, body: &Body, node: &Node) -> [Vec<Html>; 4] {
    let op = node.op.as_ref().map_or(vec![html!("<em>enters</em>")], |op| {
        let (name, settings) = op.strip_suffix('>').and_then(|op| op.split_once('<')).unwrap_or((op, ""));
        let words: Vec<_> = settings.split_whitespace().collect();
        let settings = wrap(&words, OP_WIDTH).map(|line| html!("<em>{}</em>", line.join(" ")));
        [html!("<b>{}{}</b>", node.merged.then_some("& "), name)].into_iter().chain(settings).collect()
    });
    [
        op,
        node.results.iter().flat_map(|result| variable(body, (*result, None), RESULT_WIDTH)).collect(),
        node.reads.iter().flat_map(|read| variable(body, *read, READS_WIDTH)).collect(),
        wrap(node.rules, RULES_WIDTH).map(|rules| rule_links(plan, rules)).collect(),
    ]
}
