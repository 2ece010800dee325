//! Tokenizes a text of any length in overlapping windows, as a tokenizer takes hundreds of times a text's size.

use std::ops::Range;

use ftc_ir::Result;

use super::TextCodec;
use super::encode::untokenizable;
use crate::panics::tokenizing;

/// The most bytes that are tokenized at once.
pub const WINDOW: usize = 64 << 10;
/// The text on either side of a cut that the tokenizer sees, so that its tokens there are those of the whole text.
const OVERLAP: usize = 2 << 10;

impl TextCodec {
    pub(super) fn ids(&self, text: &str) -> Result<Vec<u32>> {
        if text.len() <= WINDOW {
            return Ok(tokenizing(|| self.tokenizer.encode_fast(text, false))
                .map_err(untokenizable)?
                .get_ids()
                .to_vec());
        }
        let mut ids = Vec::new();
        self.each_token(text, |id, _| ids.push(id)).map(|()| ids)
    }

    /// Shows `visit` each token, with the bytes of `text` that it stands for.
    pub(super) fn each_token(&self, text: &str, mut visit: impl FnMut(u32, Range<usize>)) -> Result<()> {
        // The window starts at `start`, and the tokens before `done` have been shown.
        let (mut start, mut done) = (0, 0);
        while done < text.len() {
            let end = text.floor_char_boundary(start + WINDOW);
            let encoding = tokenizing(|| self.tokenizer.encode(&text[start..end], false)).map_err(untokenizable)?;
            let (ids, offsets) = (encoding.get_ids(), encoding.get_offsets());
            let token_at = |byte: usize| offsets.partition_point(|(from, _)| start + from < byte);
            let byte_of =
                |token: usize| offsets.get(token).map_or(end, |(from, _)| text.floor_char_boundary(start + from));
            let first = token_at(done);
            // In a run with no word boundary the two windows may disagree. No text is lost over that.
            if start < done && byte_of(first) != done {
                start = done;
                continue;
            }
            let last = if end == text.len() { ids.len() } else { token_at(end - OVERLAP) };
            (first..last).for_each(|token| visit(ids[token], start + offsets[token].0..start + offsets[token].1));
            done = byte_of(last).max(text.ceil_char_boundary(done + 1));
            start = byte_of(token_at(done.saturating_sub(OVERLAP))).min(done);
        }
        Ok(())
    }
}
