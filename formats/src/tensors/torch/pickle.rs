//! Reads the pickles that `torch.save` writes, as data.
//!
//! A pickle is a program for a stack machine, which may name any Python function and call it. This reader calls
//! nothing: it knows the few names that a dictionary of tensors uses, builds a description in their place, and refuses
//! every other name and instruction.

use std::collections::HashMap;
use std::io::{self, BufRead, Read};

use super::fault::{Fault, Outcome, damaged};
use super::objects::{Id, Object, Objects, global};

/// A model has a few dozen instructions for each tensor, so these allow some 50,000 tensors in a file.
const MOST_INSTRUCTIONS: usize = 1 << 21;
const MOST_BYTES: u64 = 16 << 20;
const LONGEST_TEXT: usize = 1 << 10;

/// Reads one pickle, and leaves `source` just past it.
pub fn read(source: &mut impl BufRead) -> Outcome<Objects> {
    let (mut machine, mut source) = (Machine::default(), Operands(source.take(MOST_BYTES)));
    for _ in 0..MOST_INSTRUCTIONS {
        match source.number::<1>().and_then(|code| machine.step(code as u8, &mut source)) {
            Ok(true) if machine.stack.len() == 1 => return Ok(Objects { root: machine.stack[0], ..machine.objects }),
            Ok(true) => return Err(damaged("a pickle does not end with one object")),
            Ok(false) => {}
            Err(Fault::CutShort) if source.0.limit() == 0 => break,
            Err(fault) => return Err(fault),
        }
    }
    Err(Fault::Unsupported("a pickle far longer than any model's".to_owned()))
}

#[derive(Default)]
struct Machine {
    objects: Objects,
    stack: Vec<Id>,
    marks: Vec<usize>,
    memo: HashMap<usize, Id>,
}

impl Machine {
    /// Returns whether the pickle has ended. The comments give the names of Python's `pickletools`.
    fn step(&mut self, code: u8, source: &mut Operands<impl BufRead>) -> Outcome<bool> {
        let object = match code {
            b'N' => Object::None,
            b'G' => source.number::<8>().map(|_| Object::None)?, // BINFLOAT
            0x88 | 0x89 => Object::Integer((code == 0x88).into()), // NEWTRUE, NEWFALSE
            b'K' => Object::Integer(source.number::<1>()? as i128),
            b'M' => Object::Integer(source.number::<2>()? as i128),
            b'J' => Object::Integer((source.number::<4>()? as i32).into()),
            0x8a => Object::Integer(source.long()?),          // LONG1
            b'U' | 0x8c => Object::Text(source.text::<1>()?), // SHORT_BINSTRING, SHORT_BINUNICODE
            b'T' | b'X' => Object::Text(source.text::<4>()?), // BINSTRING, BINUNICODE
            b')' | b']' => Object::Items(Vec::new()),         // EMPTY_TUPLE, EMPTY_LIST
            b'}' => Object::Dictionary(Vec::new()),           // EMPTY_DICT
            b't' => Object::Items(self.pop_to_mark()?),       // TUPLE
            0x85..=0x87 => Object::Items(self.pop(usize::from(code - 0x84))?), // TUPLE1 to TUPLE3
            b'c' => global(&source.line()?, &source.line()?)?,
            0x93 => {
                let names = self.pop(2)?; // STACK_GLOBAL
                global(self.objects.text(names[0])?, self.objects.text(names[1])?)?
            }
            b'Q' => self.pop(1).and_then(|id| self.objects.storage(id[0]))?, // BINPERSID
            b'R' => self.pop(2).and_then(|call| self.objects.reduce(call[0], call[1]))?,
            _ => return self.rearrange(code, source).map(|()| code == b'.'),
        };
        self.stack.push(self.objects.all.len());
        self.objects.all.push(object);
        Ok(false)
    }

    /// The instructions that make no object.
    fn rearrange(&mut self, code: u8, source: &mut Operands<impl BufRead>) -> Outcome<()> {
        match code {
            b'.' => {}                                     // STOP
            0x80 => source.number::<1>().map(drop)?,       // PROTO
            0x95 => source.number::<8>().map(drop)?,       // FRAME
            b'(' => self.marks.push(self.stack.len()),     // MARK
            b'q' => self.remember(source.number::<1>()?)?, // BINPUT
            b'r' => self.remember(source.number::<4>()?)?, // LONG_BINPUT
            0x94 => self.remember(self.memo.len())?,       // MEMOIZE
            b'h' => self.recall(source.number::<1>()?)?,   // BINGET
            b'j' => self.recall(source.number::<4>()?)?,   // LONG_BINGET
            b'a' | b's' | b'e' | b'u' => {
                let new = match code {
                    b'a' => self.pop(1)?,     // APPEND
                    b's' => self.pop(2)?,     // SETITEM
                    _ => self.pop_to_mark()?, // APPENDS, SETITEMS
                };
                let top = self.top()?;
                match (&mut self.objects.all[top], code) {
                    (Object::Items(items), b'a' | b'e') => items.extend(new),
                    (Object::Dictionary(items), b's' | b'u') if new.len().is_multiple_of(2) => items.extend(new),
                    _ => return Err(damaged("a pickle adds items to something that holds none")),
                }
            }
            // BUILD. A dictionary's only attribute is the versions of the model's modules.
            b'b' => self.pop(1).and_then(|_| self.objects.entries(self.top()?).map(drop))?,
            _ => return Err(Fault::Unsupported(format!("the pickle instruction {code:#04x}"))),
        }
        Ok(())
    }

    fn pop(&mut self, count: usize) -> Outcome<Vec<Id>> {
        let floor = self.marks.last().copied().unwrap_or(0);
        let rest = self.stack.len().checked_sub(count).filter(|rest| *rest >= floor);
        Ok(self.stack.split_off(rest.ok_or_else(|| damaged("a pickle takes more objects than it has made"))?))
    }

    fn pop_to_mark(&mut self) -> Outcome<Vec<Id>> {
        let mark = self.marks.pop().ok_or_else(|| damaged("a pickle ends a list that it has not begun"))?;
        Ok(self.stack.split_off(mark))
    }

    fn top(&self) -> Outcome<Id> {
        self.stack.last().copied().ok_or_else(|| damaged("a pickle takes more objects than it has made"))
    }

    fn remember(&mut self, slot: usize) -> Outcome<()> {
        self.memo.insert(slot, self.top()?);
        Ok(())
    }

    fn recall(&mut self, slot: usize) -> Outcome<()> {
        self.stack.push(*self.memo.get(&slot).ok_or_else(|| damaged("a pickle recalls an object that it never made"))?);
        Ok(())
    }
}

/// The bytes that follow instructions.
struct Operands<R>(io::Take<R>);

impl<R: BufRead> Operands<R> {
    /// Unsigned, of `BYTES` bytes.
    fn number<const BYTES: usize>(&mut self) -> Outcome<usize> {
        let mut bytes = [0; 8];
        self.0.read_exact(&mut bytes[..BYTES])?;
        Ok(u64::from_le_bytes(bytes) as usize)
    }

    /// Signed, after its length.
    fn long(&mut self) -> Outcome<i128> {
        let (len, mut bytes) = (self.number::<1>()?, [0; 16]);
        self.0.read_exact(bytes.get_mut(..len).ok_or_else(|| damaged("a number is too long"))?)?;
        let unused = 8 * (16 - len.max(1));
        Ok(i128::from_le_bytes(bytes) << unused >> unused)
    }

    /// After its length, which has `BYTES` bytes.
    fn text<const BYTES: usize>(&mut self) -> Outcome<String> {
        let len = Some(self.number::<BYTES>()?).filter(|len| *len <= LONGEST_TEXT);
        let mut bytes = vec![0; len.ok_or_else(|| damaged("a name is too long"))?];
        self.0.read_exact(&mut bytes)?;
        String::from_utf8(bytes).map_err(|_| damaged("a name is not UTF-8"))
    }

    fn line(&mut self) -> Outcome<String> {
        let mut bytes = Vec::new();
        (&mut self.0).take(LONGEST_TEXT as u64).read_until(b'\n', &mut bytes)?;
        match bytes.pop() {
            Some(b'\n') => Ok(String::from_utf8_lossy(&bytes).into_owned()),
            _ if bytes.len() + 1 < LONGEST_TEXT => Err(Fault::CutShort),
            _ => Err(damaged("a name is too long")),
        }
    }
}
