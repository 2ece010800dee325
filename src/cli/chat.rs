//! `ftc chat`.

use std::io::{IsTerminal, Write};

use crate::Error;
use crate::internal::Observer;
use ftc_runtime::{Generator, Replier, Request};

use super::generate::Replies;
use super::{Result, terminal};

const NEW: &str = "/new";

/// The next line of standard input, or `None` at its end.
fn next_line() -> Result<Option<String>> {
    if std::io::stdin().is_terminal() {
        _ = std::io::stderr().write_all(b"> ");
    }
    std::io::stdin().lines().next().transpose().map_err(|error| Error::io("read", "standard input".as_ref(), &error))
}

/// Prints the reply as it grows, and gives all of it.
fn reply(
    Generator { plan, codec, .. }: &Generator,
    write: Replier,
    request: Request,
    observer: Observer,
) -> Result<String> {
    let (mut whole, mut shown) = (String::new(), String::new());
    write(&[request], &mut |reply| {
        whole = reply.text(plan, codec)?;
        // A token can end within a character, or between the two that end a line.
        let settled =
            if reply.ending.is_some() { &whole } else { whole.trim_end_matches([char::REPLACEMENT_CHARACTER, '\r']) };
        if let Some(new) = settled.strip_prefix(&shown) {
            terminal::result(new)?;
            shown = settled.to_owned();
        }
        if reply.ending.is_some() {
            terminal::result("\n")?;
            reply.cut_short(plan).into_iter().for_each(observer);
        }
        _ = std::io::stdout().flush();
        Ok(())
    })?;
    Ok(whole)
}

pub fn chat(arguments: &Replies, observer: Observer) -> Result {
    let settings = arguments.settings(1024, observer);
    let opening = Vec::from_iter(settings.system.clone().map(|text| ("system", text)));
    arguments.trial.generate((arguments.base, 1), observer, |generator, _| {
        // A model with no template is refused before it loads.
        generator.codec.conversation(&[&opening[..], &[("user", "Hello".to_owned())]].concat())?;
        generator.run(|write| {
            terminal::note(&format!("each line is a message; {NEW} starts again, and Ctrl-D ends"));
            let (mut messages, mut turn) = (opening.clone(), 0);
            while let Some(line) = next_line()? {
                match line.trim() {
                    "" => continue,
                    NEW => {
                        messages.clone_from(&opening);
                        continue;
                    }
                    text => messages.push(("user", text.to_owned())),
                }
                match generator
                    .codec
                    .conversation(&messages)
                    .and_then(|ids| Request::new(generator.plan, ids, &settings, turn))
                {
                    Ok(request) => messages.push(("assistant", reply(generator, write, request, observer)?)),
                    Err(error) => {
                        terminal::warn(&error.with_remedy(&format!("write a shorter message, or {NEW}")));
                        messages.pop();
                    }
                }
                turn += 1;
            }
            Ok(())
        })
    })
}
