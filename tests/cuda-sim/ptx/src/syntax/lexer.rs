//! Splits PTX into tokens.

use crate::Fault;

/// A place in the text to resume from.
#[derive(Clone, Copy)]
pub struct Position {
    offset: usize,
    line: u32,
}

impl Position {
    pub const START: Self = Self { offset: 0, line: 1 };
}

/// Yields words, directives, strings and single marks, and the empty token at the end.
#[derive(Clone)]
pub struct Lexer<'a> {
    text: &'a str,
    token: &'a str,
    /// Where `token` starts.
    position: Position,
}

impl<'a> Lexer<'a> {
    pub fn new(text: &'a str, position: Position) -> Self {
        let mut lexer = Self { text, token: "", position };
        lexer.next();
        lexer
    }

    pub fn position(&self) -> Position {
        self.position
    }

    pub fn line(&self) -> u32 {
        self.position.line
    }

    pub fn peek(&self) -> &'a str {
        self.token
    }

    pub fn next(&mut self) -> &'a str {
        let token = self.token;
        self.position.offset += token.len();
        self.skip_blanks();
        let rest = &self.text[self.position.offset..];
        self.token = &rest[..token_len(rest)];
        token
    }

    pub fn eat(&mut self, token: &str) -> bool {
        let found = self.token == token;
        if found {
            self.next();
        }
        found
    }

    pub fn expect(&mut self, token: &str) -> Result<(), Fault> {
        if self.eat(token) { Ok(()) } else { Err(self.unexpected(&format!("`{token}`"))) }
    }

    pub fn unexpected(&self, wanted: &str) -> Fault {
        Fault::syntax(format!("expected {wanted}, found `{}`", self.token)).at_line(self.line())
    }

    pub fn name(&mut self) -> Result<&'a str, Fault> {
        let is_name = self.token.starts_with(|first: char| first.is_ascii_alphabetic() || "_$%".contains(first));
        if is_name { Ok(self.next()) } else { Err(self.unexpected("a name")) }
    }

    /// A size or count.
    pub fn count(&mut self) -> Result<u32, Fault> {
        let count = self.token.parse().map_err(|_| self.unexpected("a count"))?;
        self.next();
        Ok(count)
    }

    /// Items separated by commas, up to and including `close`.
    pub fn list<T>(&mut self, close: &str, item: impl Fn(&mut Self) -> Result<T, Fault>) -> Result<Vec<T>, Fault> {
        let mut items = Vec::new();
        while !self.eat(close) {
            if !items.is_empty() {
                self.expect(",")?;
            }
            items.push(item(self)?);
        }
        Ok(items)
    }

    /// Skips a directive that ends with its line.
    pub fn skip_line(&mut self) {
        let line = self.line();
        while self.line() == line && !self.next().is_empty() {}
    }

    pub fn skip_braces(&mut self) -> Result<(), Fault> {
        self.expect("{")?;
        let mut depth = 1;
        while depth > 0 {
            match self.next() {
                "{" => depth += 1,
                "}" => depth -= 1,
                "" => return Err(self.unexpected("`}`")),
                _ => {}
            }
        }
        Ok(())
    }

    fn skip_blanks(&mut self) {
        loop {
            let rest = &self.text[self.position.offset..];
            let len = match rest.as_bytes() {
                [b' ' | b'\t' | b'\r' | b'\n' | 0, ..] => 1,
                [b'/', b'/', ..] => rest.find('\n').unwrap_or(rest.len()),
                [b'/', b'*', ..] => rest.find("*/").map_or(rest.len(), |end| end + 2),
                _ => return,
            };
            self.position.line += rest[..len].bytes().filter(|&byte| byte == b'\n').count() as u32;
            self.position.offset += len;
        }
    }
}

fn token_len(text: &str) -> usize {
    let bytes = text.as_bytes();
    let in_word = |byte: u8| byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'$' | b'%');
    match bytes.first() {
        Some(b'"') => text[1..].find('"').map_or(text.len(), |end| end + 2),
        Some(b'.') => 1 + bytes[1..].iter().take_while(|&&byte| in_word(byte)).count(),
        Some(&first) if in_word(first) => {
            let mut len = 1;
            loop {
                len += match bytes[len..] {
                    [b':', b':', ..] => 2,
                    [byte, ..] if in_word(byte) || byte == b'.' => 1,
                    _ => return len,
                }
            }
        }
        _ => text.chars().next().map_or(0, char::len_utf8),
    }
}
