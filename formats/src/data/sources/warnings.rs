//! Names the files of a folder or a data set that a job leaves out.

use std::collections::BTreeSet;

use ftc_ir::Diagnostic;

use super::layout::{Layout, TRAIN};
use super::origin::Origin;
use super::{Choice, Sources};

/// The most files that one warning names.
const MOST_NAMES: usize = 10;

impl Sources<'_> {
    /// On files that are not read, or whose split is in doubt. It fetches nothing.
    pub fn warnings(&self) -> Vec<Diagnostic> {
        let (Ok(trained), Ok(evaluated)) = (self.train_choices(), self.eval_choices()) else { return Vec::new() };
        let identities = |choices: &[Choice]| {
            let files = choices.iter().flat_map(|choice| choice.files.iter().map(|file| (choice.origin, file)));
            BTreeSet::from_iter(files.map(|(origin, file)| origin.identity(&self.root, file)))
        };
        let (trained_files, evaluated_files) = (identities(&trained), identities(&evaluated));
        let mut warnings = Vec::new();
        for ((name, _, chosen), origin) in &self.origins {
            let Origin::Tree(tree, Layout { splits, possible, unread, .. }) = origin else { continue };
            let is_trained = |file: &str| trained_files.contains(&origin.identity(&self.root, file));
            let is_left =
                |file: &str| !is_trained(file) && !evaluated_files.contains(&origin.identity(&self.root, file));
            let is_source = self.recipe.sources.iter().any(|source| source.path == *name);
            let field = if is_source { "data.source" } else { "data.eval_source" };
            let mut warn = |files: &[String], applies: &dyn Fn(&str) -> bool, fault: &str, remedy: &str| {
                let labels = Vec::from_iter(files.iter().filter(|file| applies(file)).map(|file| tree.label(file)));
                if !labels.is_empty() {
                    warnings.push(Diagnostic::new(format!("{fault}: {}", list(&labels)), remedy).in_field(field));
                }
            };

            let remedy = "if they hold records, name them in the spec, after saving any other kind as .json, .jsonl, \
                          .csv, .tsv, .txt, .parquet, .arrow or .xlsx";
            warn(unread, &is_left, "these files are not read", remedy);
            // On the hub, splits that a job does not use are the rule.
            if !tree.is_local() || !chosen.is_empty() {
                continue;
            }
            for (split, files) in splits {
                let remedy = match (is_source, split.as_str()) {
                    (true, TRAIN) => format!("to train on them, add `+{split}` to `data.split`"),
                    (true, _) => format!(
                        "to evaluate on them, set `data.eval_split: \"{split}\"`; to train on them, add `+{split}` to \
                         `data.split`"
                    ),
                    (false, _) => format!("to evaluate on them, name `{split}` in `data.eval_split`"),
                };
                warn(files, &is_left, &format!("these files are the split `{split}`, which is not used"), &remedy);
            }
            for (split, files) in possible {
                let fault = format!("these files are trained on, although their names may mean the split `{split}`");
                let remedy = "to hold them out, name them as `data.eval_source` or move them to a folder `test`";
                warn(files, &is_trained, &fault, remedy);
            }
            let choices = trained.iter().chain(&evaluated).filter(|choice| choice.source.path == *name);
            let files = Vec::from_iter(choices.flat_map(|choice| choice.files.iter().cloned()));
            warnings.extend(tree.shortfall(&files).map(|warning| warning.in_field(field)));
        }
        warnings
    }
}

fn list(labels: &[String]) -> String {
    let named = Vec::from_iter(labels.iter().take(MOST_NAMES).map(|label| format!("`{}`", label.escape_debug())));
    let more = labels.len() - named.len();
    named.join(", ") + &if more > 0 { format!(" and {more} more") } else { String::new() }
}

#[cfg(test)]
mod tests {
    use ftc_ir::job::DataRecipe;
    use serde_json::json;

    use super::*;

    /// Of a folder `d` with these files.
    fn causes(names: &[&str], eval_split: Option<&str>) -> Vec<String> {
        let root = tempfile::tempdir().unwrap();
        names.iter().for_each(|name| crate::files::write(&root.path().join("d").join(name), b"").unwrap());
        let eval = eval_split.map_or(json!("None"), |_| json!({"Sources": ["d"]}));
        let recipe = json!({
            "sources": ["d"], "split": "train", "eval": eval, "eval_split": eval_split, "columns": {},
            "format": {}, "ignore": [], "min_len": 0, "deduplicate": false,
            "drop_system": false, "max_len": 8, "overlong": "Drop", "packing": false, "train_on": "All",
            "responses": "One", "text_files": "Whole", "prompt_format": "Auto", "template_arguments": {},
        });
        let recipe: DataRecipe = serde_json::from_value(recipe).unwrap();
        Sources::open(root.path(), &recipe).unwrap().warnings().into_iter().map(|warning| warning.cause).collect()
    }

    #[test]
    fn each_file_that_is_left_out_is_named() {
        assert_eq!(causes(&["a.jsonl", "README.md", "job.ron", ".hidden", "test.jsonl"], Some("test")), [""; 0]);
        let expected = [
            "these files are not read: `d/b.docx`, `d/config.json`",
            "these files are the split `test`, which is not used: `d/test.jsonl`",
            "these files are trained on, although their names may mean the split `validation`: `d/web_dev.jsonl`",
        ];
        assert_eq!(causes(&["b.docx", "config.json", "test.jsonl", "web_dev.jsonl"], None), expected);
        let expected = ["these files are not read: `d/more.jsonl`", "`d` has only 1 of the 2 shards `data/train-*`"];
        assert_eq!(causes(&["data/train-00000-of-00002.jsonl", "more.jsonl"], None), expected);
    }
}
