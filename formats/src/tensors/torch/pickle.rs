//! Reads the pickles that `torch.save` writes, as data.
//!
//! A pickle is a program for a stack machine, which may name any Python function and call it. This reader calls
//! nothing: it knows the few names that a dictionary of tensors uses, builds a description in their place, and refuses
//! every other name and instruction.

use std::collections::HashMap;
use std::io::{self, BufRead, Read};

use crate::tensors::Dtype;

/// A model has a few dozen instructions for each tensor, so these allow some 50,000 tensors in a file.
const MOST_INSTRUCTIONS: usize = 1 << 21;
const MOST_BYTES: u64 = 16 << 20;
const LONGEST_TEXT: usize = 1 << 10;
const MOST_DIMENSIONS: usize = 8;

const STORAGES: [(&str, Dtype); 10] = [
    ("FloatStorage", Dtype::F32),
    ("HalfStorage", Dtype::F16),
    ("BFloat16Storage", Dtype::BF16),
    ("DoubleStorage", Dtype::F64),
    ("BoolStorage", Dtype::BOOL),
    ("ByteStorage", Dtype::U8),
    ("CharStorage", Dtype::I8),
    ("ShortStorage", Dtype::I16),
    ("IntStorage", Dtype::I32),
    ("LongStorage", Dtype::I64),
];

pub type Outcome<T> = Result<T, Fault>;

#[derive(Debug)]
pub enum Fault {
    CutShort,
    Damaged(String),
    /// Something that PyTorch can read, and this reader does not.
    Unsupported(String),
    Unreadable(io::Error),
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        if error.kind() == io::ErrorKind::UnexpectedEof { Self::CutShort } else { Self::Unreadable(error) }
    }
}

pub fn damaged(what: &str) -> Fault {
    Fault::Damaged(what.to_owned())
}

/// An object's place among [`Pickle::objects`]. Objects hold these and not each other, so nothing here recurses.
type Id = usize;

#[derive(Debug)]
enum Object {
    None,
    Integer(i128),
    Text(String),
    /// A tuple or a list.
    Items(Vec<Id>),
    /// Keys and values in turn.
    Dictionary(Vec<Id>),
    Function(Function),
    StorageClass(Dtype),
    Storage(Storage),
    Tensor(Box<View>),
}

#[derive(Clone, Copy, Debug)]
enum Function {
    OrderedDict,
    RebuildTensor,
    RebuildParameter,
}

/// A run of elements elsewhere in the file, which tensors may share.
#[derive(Clone, Copy, Debug)]
pub struct Storage {
    key: Id,
    pub dtype: Dtype,
    pub elements: usize,
}

#[derive(Debug)]
pub struct View {
    pub storage: Storage,
    pub first: usize,
    pub shape: Vec<usize>,
    pub strides: Vec<usize>,
}

#[derive(Debug, Default)]
pub struct Pickle {
    objects: Vec<Object>,
    stack: Vec<Id>,
    marks: Vec<usize>,
    memo: HashMap<usize, Id>,
}

impl Pickle {
    /// Reads one pickle, and leaves `source` just past it.
    pub fn read(source: &mut impl BufRead) -> Outcome<Self> {
        let (mut pickle, mut source) = (Self::default(), Operands(source.take(MOST_BYTES)));
        for _ in 0..MOST_INSTRUCTIONS {
            match source.number::<1>().and_then(|code| pickle.step(code as u8, &mut source)) {
                Ok(true) if pickle.stack.len() == 1 => return Ok(pickle),
                Ok(true) => return Err(damaged("a pickle does not end with one object")),
                Ok(false) => {}
                Err(Fault::CutShort) if source.0.limit() == 0 => break,
                Err(fault) => return Err(fault),
            }
        }
        Err(Fault::Unsupported("a pickle far longer than any model's".to_owned()))
    }

    /// Returns whether the pickle has ended. The comments give the names of Python's `pickletools`.
    fn step(&mut self, code: u8, source: &mut Operands<impl BufRead>) -> Outcome<bool> {
        let object = match code {
            b'N' => Object::None,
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
                global(self.text(names[0])?, self.text(names[1])?)?
            }
            b'Q' => self.pop(1).and_then(|id| self.storage(id[0]))?, // BINPERSID
            b'R' => self.pop(2).and_then(|call| self.reduce(call[0], call[1]))?,
            _ => return self.rearrange(code, source).map(|()| code == b'.'),
        };
        self.stack.push(self.objects.len());
        self.objects.push(object);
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
                match (&mut self.objects[top], code) {
                    (Object::Items(items), b'a' | b'e') => items.extend(new),
                    (Object::Dictionary(items), b's' | b'u') if new.len().is_multiple_of(2) => items.extend(new),
                    _ => return Err(damaged("a pickle adds items to something that holds none")),
                }
            }
            // BUILD. A dictionary's only attribute is the versions of the model's modules.
            b'b' => self.pop(1).and_then(|_| self.entries(self.top()?).map(drop))?,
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

    /// From `("storage", class, key, device, elements)`, to which the legacy format adds a `None`.
    fn storage(&self, id: Id) -> Outcome<Object> {
        if let &[kind, class, key, _, elements, ref rest @ ..] = self.items(id)?
            && let Object::StorageClass(dtype) = self.objects[class]
            && self.text(kind)? == "storage"
            && rest.iter().all(|view| matches!(self.objects[*view], Object::None))
        {
            return Ok(Object::Storage(Storage { key, dtype, elements: self.size(elements)? }));
        }
        Err(Fault::Unsupported("a reference to something other than a whole storage".to_owned()))
    }

    /// What stands for the result of a call.
    fn reduce(&self, function: Id, arguments: Id) -> Outcome<Object> {
        let unknown = || Fault::Unsupported("a call that makes neither a dictionary nor a plain tensor".to_owned());
        let Object::Function(function) = self.objects[function] else { return Err(unknown()) };
        let view = match (function, self.items(arguments)?) {
            (Function::OrderedDict, []) => return Ok(Object::Dictionary(Vec::new())),
            (Function::RebuildTensor, &[storage, first, shape, strides, _requires_grad, _hooks]) => {
                let Object::Storage(storage) = self.objects[storage] else { return Err(unknown()) };
                View { storage, first: self.size(first)?, shape: self.sizes(shape)?, strides: self.sizes(strides)? }
            }
            (Function::RebuildParameter, &[tensor, _requires_grad, _hooks]) => {
                let Object::Tensor(view) = &self.objects[tensor] else { return Err(unknown()) };
                View { shape: view.shape.clone(), strides: view.strides.clone(), ..**view }
            }
            _ => return Err(unknown()),
        };
        Ok(Object::Tensor(Box::new(view)))
    }

    fn text(&self, id: Id) -> Outcome<&str> {
        if let Object::Text(text) = &self.objects[id] { Ok(text) } else { Err(damaged("a name is not a string")) }
    }

    fn items(&self, id: Id) -> Outcome<&[Id]> {
        if let Object::Items(items) = &self.objects[id] { Ok(items) } else { Err(damaged("a tuple is missing")) }
    }

    fn size(&self, id: Id) -> Outcome<usize> {
        let size = if let Object::Integer(number) = self.objects[id] { number.try_into().ok() } else { None };
        size.ok_or_else(|| damaged("a size is not a whole number"))
    }

    fn sizes(&self, id: Id) -> Outcome<Vec<usize>> {
        let items = Some(self.items(id)?).filter(|items| items.len() <= MOST_DIMENSIONS);
        items.ok_or_else(|| damaged("a tensor has too many dimensions"))?.iter().map(|id| self.size(*id)).collect()
    }

    fn entries(&self, id: Id) -> Outcome<&[[Id; 2]]> {
        let Object::Dictionary(items) = &self.objects[id] else {
            return Err(Fault::Unsupported("something other than a dictionary".to_owned()));
        };
        Ok(items.as_chunks().0)
    }

    pub fn is_integer(&self, wanted: i128) -> bool {
        matches!(self.objects[self.stack[0]], Object::Integer(number) if number == wanted)
    }

    /// Whether the pickle is a dictionary in which `key` is true.
    pub fn is_true(&self, key: &str) -> Outcome<bool> {
        let is_set = |&[name, value]: &[Id; 2]| {
            self.text(name).is_ok_and(|name| name == key) && matches!(self.objects[value], Object::Integer(1))
        };
        Ok(self.entries(self.stack[0])?.iter().any(is_set))
    }

    pub fn texts(&self) -> Outcome<Vec<&str>> {
        self.items(self.stack[0])?.iter().map(|id| self.text(*id)).collect()
    }

    /// Every storage that the pickle refers to, with its key.
    pub fn storages(&self) -> impl Iterator<Item = Outcome<(&str, Storage)>> {
        let storages = self.objects.iter().filter_map(|it| if let Object::Storage(it) = it { Some(*it) } else { None });
        storages.map(|storage| Ok((self.text(storage.key)?, storage)))
    }

    /// The entries of a dictionary of tensors: each one's name, its storage's key, and its place there.
    pub fn tensors(&self) -> Outcome<Vec<(&str, &str, &View)>> {
        let entry = |&[name, value]: &[Id; 2]| match (self.text(name)?, &self.objects[value]) {
            (name, Object::Tensor(view)) => Ok((name, self.text(view.storage.key)?, &**view)),
            (name, _) => Err(Fault::Unsupported(format!("an entry `{}` that is not a tensor", name.escape_debug()))),
        };
        self.entries(self.stack[0])?.iter().map(entry).collect()
    }
}

fn global(module: &str, name: &str) -> Outcome<Object> {
    Ok(match (module, name, STORAGES.iter().find(|(class, _)| *class == name)) {
        ("collections", "OrderedDict", _) => Object::Function(Function::OrderedDict),
        ("torch._utils", "_rebuild_tensor_v2", _) => Object::Function(Function::RebuildTensor),
        ("torch._utils", "_rebuild_parameter", _) => Object::Function(Function::RebuildParameter),
        ("torch", _, Some((_, dtype))) => Object::StorageClass(*dtype),
        _ => {
            let name = format!("{module}.{name}");
            return Err(Fault::Unsupported(format!("Python code (`{}`), which ftc never runs", name.escape_debug())));
        }
    })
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
