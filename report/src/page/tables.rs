//! The decisions, the units, the rules and the job.

use ftc_ir::plan::{Decision, Group};
use ftc_ir::text::keeping;
use ftc_ir::units::{bytes, plural};
use ftc_ir::{DType, Diagnostic, Plan, Type};

use super::markup::{Html, html};
use crate::job_settings::{Topic, settings};
use crate::numbered::{Alike, gather};

pub(super) const fn colour(dtype: DType) -> &'static str {
    match dtype {
        DType::Bf16 | DType::F16 => "blue",
        DType::F32 => "green",
        DType::U8 => "amber",
        DType::Index | DType::Route => "slate",
    }
}

/// A type, in its dtype's colour.
pub(super) fn typed(dtype: DType, text: &str) -> Html {
    html!("<code class='{}'>{}</code>", colour(dtype), text)
}

/// Each gives its reason under the pointer, and leads to its entry in the glossary.
pub(super) fn rule_links(plan: &Plan, rules: &[String]) -> Html {
    let link = |rule: &String| match plan.explanation.rules.iter().position(|(name, _)| name == rule) {
        Some(number) => html!("<a href='#r{}' title='{}'>{}</a> ", number, plan.explanation.rules[number].1, rule),
        None => html!("{} ", rule),
    };
    rules.iter().map(link).collect()
}

pub(super) fn decisions(plan: &Plan) -> Html {
    let row = |made: &Decision| html!("<tr><td>{}<td><b>{}</b><td>{}\n", made.subject, made.choice, made.reason);
    let warning =
        |about: &Diagnostic| html!("<p class='warning'><b>Warning:</b> {}; {}</p>", about.cause, about.remedy);
    html!(
        "<div class='card'><table><tr><th>Subject<th>Choice<th>Why\n{}</table>{}</div>\n",
        plan.explanation.decisions.iter().map(row).collect::<Html>(),
        plan.explanation.warnings.iter().map(warning).collect::<Html>(),
    )
}

pub(super) fn units(plan: &Plan) -> Html {
    let largest = plan.groups.iter().map(Group::bytes).max().unwrap_or(0).max(1);
    let mut rows = vec![Vec::new(); plan.units.len()];
    for group in &plan.groups {
        rows[group.unit].push(html!(
            "<tr><td class='member'>{}<td>{}<td class='number'>{}<td class='share'><i class='{}' style='width:{}%'></i>\
             <td>{}<td class='rules'>{}\n",
            group.role.name().replace('_', " "),
            typed(group.dtype, &Type::vector(group.dtype, group.len).to_string()),
            bytes(group.bytes()),
            colour(group.dtype),
            100.0 * group.bytes() as f64 / largest as f64,
            keeping(plan, group).join(", "),
            rule_links(plan, &group.rules),
        ));
    }
    let units = plan.units.iter().zip(rows).map(|(unit, rows)| (&*unit.name, (&unit.rules, Html::from_iter(rows))));
    let unit = |Alike { name, count, detail: (rules, rows) }: Alike<(&Vec<String>, Html)>| {
        html!(
            "<tr class='unit'><td colspan='5'><b>{}</b> <span class='dim'>{}</span><td class='rules'>{}\n{}",
            name,
            (count > 1).then(|| format!("{}, each with", plural(count, "unit"))),
            rule_links(plan, rules),
            rows
        )
    };
    html!(
        "<p class='lead'>A unit's weights are gathered together. It holds one flat group for each role and dtype, so \
         no buffer mixes integers with what trains. Sizes are of the whole group, before sharding.</p>\n\
         <div class='card'><table><tr><th>Group<th>Type<th class='number'>Size<th><th>Kept<th>Rules\n{}</table></div>\n",
        gather(units).into_iter().map(unit).collect::<Html>()
    )
}

pub(super) fn rules(plan: &Plan) -> Html {
    let row = |(number, (name, meaning)): (usize, &(String, String))| {
        html!("<tr id='r{}'><td><code>{}</code><td>{}\n", number, name, meaning)
    };
    let rows: Html = plan.explanation.rules.iter().enumerate().map(row).collect();
    html!("<div class='card'><table><tr><th>Rule<th>Why\n{}</table></div>\n", rows)
}

pub(super) fn job(plan: &Plan) -> Html {
    let settings = settings(plan);
    let card = |(topic, title): (Topic, &str)| {
        let own = settings.iter().filter(|setting| setting.topic == topic);
        let rows: Html =
            own.map(|it| html!("<tr><td class='dim'>{}<td><samp>{}</samp>\n", it.name, it.text())).collect();
        html!("<div class='card'><h3>{}</h3><table>{}</table></div>\n", title, rows)
    };
    let topics =
        [(Topic::Settings, "Settings"), (Topic::Model, "Model"), (Topic::Data, "Data"), (Topic::Target, "Target")];
    html!("<div class='job'>{}</div>", topics.into_iter().map(card).collect::<Html>())
}
