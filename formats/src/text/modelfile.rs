//! Ollama's Modelfile. Its templates are Go's, so the chat template is rendered on samples and cut at their texts.

use ftc_ir::{Diagnostic, Result};

use super::{Chat, TextCodec, message};

/// Stands for a message's text. No filter of a template changes a private-use character.
const TEXT: &str = "\u{f0000}";

/// Text that Go's templates, and a Modelfile's quotes, take as it is.
fn literal(text: &str) -> String {
    text.replace("{{", "{{ `{{` }}").replace(r#"""""#, r#"{{ "\x22\x22\x22" }}"#)
}

impl TextCodec {
    /// For the GGUF file `name` beside it. `chats` says whether the model trained on the template's texts.
    pub fn modelfile(&self, name: &str, chats: bool) -> Result<String> {
        let template = if chats { self.go_template()? } else { "{{ .Prompt }}".to_owned() };
        let stops = self.stop_tokens.iter().filter_map(|id| self.marker(*id)).filter(|it| !it.contains(['"', '\n']));
        let stops = String::from_iter(stops.map(|text| format!("PARAMETER stop \"{text}\"\n")));
        Ok(format!("FROM \"./{name}\"\nTEMPLATE \"\"\"{template}\"\"\"\n{stops}"))
    }

    /// What the template writes around the messages of these roles, when it asks for a reply to them.
    fn around<const N: usize>(&self, roles: &[&str]) -> Result<[String; N]> {
        let messages = roles.iter().map(|role| message(role, TEXT)).collect();
        let text = self.template(false)?.ask(Chat { messages, ..Chat::default() })?;
        // Ollama adds the BOS as it tokenizes.
        let bos = self.bos.and_then(|id| self.marker(id)).filter(|_| self.adds_bos(true) == Ok(true));
        let text = bos.and_then(|bos| text.strip_prefix(bos)).unwrap_or(&text);
        Vec::from_iter(text.split(TEXT).map(literal)).try_into().map_err(|_| {
            Diagnostic::new(
                "the chat template does not write each message once",
                "write a Modelfile's TEMPLATE yourself",
            )
        })
    }

    fn go_template(&self) -> Result<String> {
        let [opening, ask] = self.around(&["user"])?;
        let [before_system, after_system, _] = self.around(&["system", "user"])?;
        let [_, before_reply, after_reply, _] = self.around(&["user", "assistant", "user"])?;
        Ok([
            "{{ if .System }}",
            &before_system,
            "{{ .System }}",
            &after_system,
            "{{ else }}",
            &opening,
            "{{ end }}{{ range $i, $m := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}",
            r#"{{ if eq .Role "user" }}{{ .Content }}{{ if $last }}"#,
            &ask,
            "{{ else }}",
            &before_reply,
            r#"{{ end }}{{ else if eq .Role "assistant" }}{{ .Content }}{{ if not $last }}"#,
            &after_reply,
            "{{ end }}{{ end }}{{ end }}",
        ]
        .concat())
    }
}
