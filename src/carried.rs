//! What a plan carries of its spec. People share plans and publish exports, so neither says where its author's files lie
//! or what the comments said.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use ftc_compiler::spec::{fields, without_comments};
use ftc_formats::card::without_tokens;

use crate::{Error, Plan, Result, Setting, Spec};

impl Spec {
    pub(crate) fn carried_text(&self) -> String {
        without_tokens(&without_comments(&self.text))
    }

    /// The same job, with each absolute path made relative to the spec's folder.
    pub(crate) fn with_relative_paths(&self) -> Result<Self> {
        let (mut spec, settings) = (self.clone(), &self.settings);
        let Ok(root) = Path::new(".").join(&self.root).canonicalize() else { return Ok(spec) };
        let relative = |path: &String| match pathdiff::diff_paths(path, &root).filter(|_| path.starts_with('/')) {
            Some(way) if way.starts_with("..") => way.display().to_string(),
            // Without the dot, a missing folder would be taken for a hub id.
            Some(way) => format!("./{}", way.display()),
            None => path.clone(),
        };
        let paths = [
            ("model.source", Some(&settings.model.source)),
            ("adapter.init_from", settings.lora().and_then(|lora| lora.init_from.as_ref())),
            ("data.chat_template", settings.data.chat_template.as_ref().filter(|setting| setting.ends_with(".jinja"))),
            ("output.dir", Some(&settings.output.dir)),
        ];
        for (field, path) in paths {
            if let Some(path) = path.filter(|path| path.starts_with('/')) {
                spec.set(field, relative(path))?;
            }
        }
        let data = &settings.data;
        for (field, sources) in [("data.source", Some(&data.source)), ("data.eval_source", data.eval_source.as_ref())] {
            if let Some(sources) = sources.filter(|sources| sources.0.iter().any(|it| it.path.starts_with('/'))) {
                let mut sources = sources.clone();
                sources.0.iter_mut().for_each(|source| source.path = relative(&source.path));
                spec.set(field, Setting::ron(sources.to_ron()))?;
            }
        }
        Ok(spec)
    }

    pub(crate) fn field_fingerprints(&self) -> BTreeMap<String, String> {
        let fingerprint = |value: String| blake3::hash(value.as_bytes()).to_hex()[..16].to_owned();
        fields(&self.text).into_iter().map(|(field, value)| (field, fingerprint(value))).collect()
    }
}

impl Plan {
    /// Refuses a plan whose spec has been edited since. A plan that has left its spec behind still runs.
    pub(crate) fn check_spec_file(&self) -> Result<()> {
        let Some(then) = &self.verified.spec_file else { return Ok(()) };
        let file = self.root.join(&then.name);
        if !file.is_file() {
            return Ok(());
        }
        let stale = |what: String| {
            let remedy = "compile the spec again, or undo the edit; `ftc compile --set` makes variants of one spec";
            Error::new(format!("the plan is stale: {what}"), remedy).at(file.display())
        };
        let spec = Spec::load(&file).map_err(|error| stale(format!("its spec no longer reads: {}", error.cause)))?;
        let now = spec.field_fingerprints();
        let names = BTreeSet::from_iter(then.fields.keys().chain(now.keys()));
        let edited = names.into_iter().filter(|name| then.fields.get(*name) != now.get(*name));
        match Vec::from_iter(edited.map(|name| format!("`{name}`"))).join(", ") {
            none if none.is_empty() => Ok(()),
            names => Err(stale(format!("{names} changed in the spec since it was compiled"))),
        }
    }
}
