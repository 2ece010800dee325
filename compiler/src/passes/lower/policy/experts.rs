//! What the spec may ask of experts: only what has an effect, and what PEFT can load afterwards.

use ftc_ir::plan::Parameter;
use ftc_ir::units::plural;
use ftc_ir::{Diagnostic, Result};

use super::{Policy, short_names};
use crate::passes::lower::{Inventory, Module};
use crate::spec::Objective;

pub(super) fn is_expert(module: &str) -> bool {
    module.contains(Parameter::EVERY_EXPERT)
}

fn expert_layers(modules: &[Module]) -> impl Iterator<Item = &Module> + Clone {
    modules.iter().filter(|module| is_expert(&module.name))
}

fn refuse(field: &str, cause: &str, remedy: &str) -> Result<()> {
    Err(Diagnostic::new(cause, remedy).in_field(field))
}

impl Policy<'_> {
    /// The last names of the experts' layers that have an adapter.
    pub(super) fn adapted_expert_layers<'a>(&self, modules: &'a [Module]) -> Vec<&'a str> {
        short_names(expert_layers(modules).filter(|module| self.adapter(&module.name).is_some()))
    }

    pub fn confirm_experts(&self, Inventory { modules, balance, .. }: &Inventory) -> Result<()> {
        let layers = short_names(expert_layers(modules));
        if layers.is_empty() && self.spec.model.router_loss.is_some_and(|weight| weight > 0.0) {
            return refuse("model.router_loss", "the model has no experts to balance", "remove it");
        }
        if balance.is_none() && self.spec.model.router_loss.is_some_and(|weight| weight > 0.0) {
            return refuse(
                "model.router_loss",
                "the model's routers are sigmoids, which have no balancing loss",
                "remove it",
            );
        }
        if balance.is_some() && self.spec.objective != Objective::Sft {
            let remedy = "set `router_loss: 0.0`, or use `objective: Sft`";
            return refuse("model.router_loss", "the experts' balancing loss goes only with `Sft`", remedy);
        }
        let Some(lora) = self.spec.lora() else { return Ok(()) };
        if let Some(module) = expert_layers(modules).find(|module| self.train_also.covers(&module.name)) {
            let cause = format!("`train_also` reaches `{}`, and an adapter cannot hold whole experts", module.name);
            let remedy = "adapt them with `experts: true`, or use `adapter: Full`; or name a module that holds none";
            return refuse("adapter.train_also", &cause, remedy);
        }
        let adapted = self.adapted_expert_layers(modules);
        match layers[..] {
            _ if !lora.experts => Ok(()),
            [_, ..] if !self.adapts_experts => {
                let cause = "PEFT could not load an adapter of this family's experts";
                refuse("adapter.experts", cause, "remove it; `adapter: Full` trains them")
            }
            [gate, up, down] if adapted.len() < layers.len() && adapted.iter().any(|layer| *layer != down) => {
                let cause = format!("PEFT could not load an adapter of only the experts' {}", adapted.join(" and "));
                refuse("adapter.targets", &cause, &format!("name all of {gate}, {up} and {down}, or {down} alone"))
            }
            [] => refuse("adapter.experts", "the model has no experts to adapt", "remove it"),
            _ if adapted.is_empty() => {
                let remedy = format!("remove it, or add to `targets`: {}", layers.join(", "));
                refuse("adapter.experts", "`experts` is set, but no target names a layer of theirs", &remedy)
            }
            _ => Ok(()),
        }
    }

    /// A warning, if the targets name layers of experts and yet do not reach them.
    pub fn experts_left_out(&self, modules: &[Module]) -> Option<Diagnostic> {
        self.spec.lora().filter(|lora| !lora.experts && self.adapts_experts)?;
        let named = expert_layers(modules).filter(|module| self.is_target(&module.name));
        let layers = short_names(named.clone());
        let blocks = named.count().checked_div(layers.len())?;
        let cause = format!("the adapter leaves out the experts' {} in {}", layers.join(", "), plural(blocks, "layer"));
        Some(Diagnostic::new(cause, "add `experts: true` to adapt them too").in_field("adapter.targets"))
    }
}
