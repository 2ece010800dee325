//! A plan as one web page, with no script and nothing to fetch.

mod axis;
mod estimate;
mod flow;
mod graph;
mod markup;
mod memory;
mod streams;
mod tables;

use ftc_ir::plan::Storage;
use ftc_ir::units::{bytes, count, plural};
use ftc_ir::{Plan, Verified};

use estimate::Step;
use markup::{Html, html};

/// The memory and the streams over a step, the units and their groups, each kind of layer's typed graph, and the reason
/// for each.
pub fn web_page(plan: &Verified) -> String {
    page(plan, &Step::of(plan)).into_string()
}

fn page(plan: &Plan, step: &Step) -> Html {
    let model = plan.model.source.name();
    let sections = [
        ("step", "One step", html!("{}{}", memory::over_step(plan, step), streams::over_step(plan, step))),
        ("memory", "Memory", memory::at_peak(plan)),
        ("decisions", "Decisions", tables::decisions(plan)),
        ("units", "Units and groups", tables::units(plan)),
        ("graphs", "Typed graphs", graph::all(plan)),
        ("rules", "Rules", tables::rules(plan)),
        ("job", "The job", tables::job(plan)),
    ];
    let links: Html = sections.iter().map(|(id, title, _)| html!("<a href='#{}'>{}</a>", id, title)).collect();
    let section =
        |(id, title, body): &(_, _, Html)| html!("<section id='{}'><h2>{}</h2>\n{}</section>\n", id, title, body);
    html!(
        "<!DOCTYPE html>\n<html lang='en'><head><meta charset='utf-8'>\n\
         <meta http-equiv='Content-Security-Policy' content=\"default-src 'none'; style-src 'unsafe-inline'\">\n\
         <meta name='viewport' content='width=device-width, initial-scale=1'>\n\
         <title>{} · ftc plan</title>\n<style>\n{}</style></head>\n<body>\n\
         <nav><b>ftc plan</b>{}</nav>\n<header><h1>{}</h1><p>{}</p>\n<dl class='figures'>{}</dl></header>\n\
         <main>{}</main>\n<footer>Made by ftc {} from a verified plan.</footer></body></html>\n",
        model,
        Html::STYLE,
        links,
        model,
        headline(plan),
        figures(plan),
        sections.iter().map(section).collect::<Html>(),
        env!("CARGO_PKG_VERSION"),
    )
}

fn headline(plan: &Plan) -> String {
    let target = &plan.target;
    let scheme = plan.parameters.iter().find_map(|parameter| match parameter.storage {
        Storage::Quantized { weight, .. } => Some(format!("base in {}", weight.scheme)),
        Storage::Dense(_) => None,
    });
    let device = target.device.name();
    let facts = [
        Some(format!("{} in {}", plan.model.family, plan.model.precision)),
        Some(plan.adapter.as_ref().map_or("full training".to_owned(), |lora| format!("LoRA of rank {}", lora.rank))),
        scheme,
        (plan.training.objective != ftc_ir::job::Objective::Sft).then(|| plan.training.objective.to_string()),
        Some(format!("{device}, {} on {}", plural(target.ranks, "rank"), plural(target.nodes, "node"))),
        Some(format!("strategy {}{}", target.strategy, if plan.offloaded().is_empty() { "" } else { ", offloaded" })),
    ];
    facts.into_iter().flatten().collect::<Vec<_>>().join(" · ")
}

fn figures(plan: &Plan) -> Html {
    let (said, training) = (&plan.explanation, &plan.training);
    let batch = plural(training.sequences_per_step(plan.target.ranks), "sequence");
    let moved = match (said.traffic_per_step, said.copies_per_step) {
        (0, 0) => ("Steps", plan.steps().map_or("unknown".to_owned(), count), format!("each of {batch}")),
        (0, copied) => ("Copied in a step", bytes(copied), "between host and device".to_owned()),
        (sent, 0) => ("Sent in a step", bytes(sent), "by each rank".to_owned()),
        (sent, copied) => ("Sent in a step", bytes(sent), format!("by each rank, and {} copied", bytes(copied))),
    };
    let figures = [
        ("Peak memory", bytes(plan.peak_bytes_per_rank()), format!("of {} for each rank", bytes(plan.target.budget))),
        ("Trains", count(plan.trainable_parameters()), format!("of {}", plural(plan.base_parameters(), "parameter"))),
        ("Step time, estimated", axis::time(said.estimated_step_seconds), format!("for {batch} in full passes")),
        moved,
    ];
    let figure = |(name, value, note)| html!("<div><dt>{}</dt><dd><b>{}</b>{}</dd></div>", name, value, note);
    figures.into_iter().map(figure).collect()
}

/// A legend's entry. `colour` is one of the style sheet's.
fn key(colour: &str, label: &str) -> Html {
    html!("<span class='key'><i class='{}'></i>{}</span>", colour, label)
}
