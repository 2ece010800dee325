//! What a pickle of tensors describes. Python's few names for such things each stand for a plain value here.

use super::fault::{Fault, Outcome, damaged};
use crate::tensors::Dtype;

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

/// An object's place among [`Objects`]. Objects hold these and not each other, so nothing here recurses deeply.
pub type Id = usize;

#[derive(Debug)]
pub enum Object {
    /// Also a float, which only a tensor's attributes hold.
    None,
    Integer(i128),
    Text(String),
    /// A tuple or a list.
    Items(Vec<Id>),
    /// Keys and values in turn.
    Dictionary(Vec<Id>),
    Function(Function),
    StorageClass(Dtype),
    /// `Tensor` or `Parameter`. A subclass may give its values another meaning.
    TensorClass,
    Storage(Storage),
    Tensor(Box<View>),
}

#[derive(Clone, Copy, Debug)]
pub enum Function {
    OrderedDict,
    RebuildTensor,
    RebuildParameter,
    RebuildFromType,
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

/// All that one pickle has made.
#[derive(Debug, Default)]
pub struct Objects {
    pub all: Vec<Object>,
    /// The one that the pickle ends with.
    pub root: Id,
}

impl Objects {
    /// From `("storage", class, key, device, elements)`, to which the legacy format adds a `None`.
    pub fn storage(&self, id: Id) -> Outcome<Object> {
        if let &[kind, class, key, _, elements, ref rest @ ..] = self.items(id)?
            && let Object::StorageClass(dtype) = self.all[class]
            && self.text(kind)? == "storage"
            && rest.iter().all(|view| matches!(self.all[*view], Object::None))
        {
            return Ok(Object::Storage(Storage { key, dtype, elements: self.size(elements)? }));
        }
        Err(Fault::Unsupported("a reference to something other than a whole storage".to_owned()))
    }

    /// What stands for the result of a call.
    pub fn reduce(&self, function: Id, arguments: Id) -> Outcome<Object> {
        let unknown = || Fault::Unsupported("a call that makes neither a dictionary nor a plain tensor".to_owned());
        let Object::Function(function) = self.all[function] else { return Err(unknown()) };
        let view = match (function, self.items(arguments)?) {
            (Function::OrderedDict, []) => return Ok(Object::Dictionary(Vec::new())),
            (Function::RebuildTensor, &[storage, first, shape, strides, _requires_grad, _hooks]) => {
                let Object::Storage(storage) = self.all[storage] else { return Err(unknown()) };
                View { storage, first: self.size(first)?, shape: self.sizes(shape)?, strides: self.sizes(strides)? }
            }
            // A last argument holds the attributes that Python code has set, which change no value.
            (Function::RebuildFromType, &[inner, class, arguments, _]) => {
                return match (&self.all[inner], &self.all[class]) {
                    (Object::Function(Function::RebuildTensor), Object::TensorClass) => self.reduce(inner, arguments),
                    _ => Err(unknown()),
                };
            }
            (Function::RebuildParameter, &[tensor, _, _] | &[tensor, _, _, _]) => {
                let Object::Tensor(view) = &self.all[tensor] else { return Err(unknown()) };
                View { shape: view.shape.clone(), strides: view.strides.clone(), ..**view }
            }
            _ => return Err(unknown()),
        };
        Ok(Object::Tensor(Box::new(view)))
    }

    pub fn text(&self, id: Id) -> Outcome<&str> {
        if let Object::Text(text) = &self.all[id] { Ok(text) } else { Err(damaged("a name is not a string")) }
    }

    fn items(&self, id: Id) -> Outcome<&[Id]> {
        if let Object::Items(items) = &self.all[id] { Ok(items) } else { Err(damaged("a tuple is missing")) }
    }

    fn size(&self, id: Id) -> Outcome<usize> {
        let size = if let Object::Integer(number) = self.all[id] { number.try_into().ok() } else { None };
        size.ok_or_else(|| damaged("a size is not a whole number"))
    }

    fn sizes(&self, id: Id) -> Outcome<Vec<usize>> {
        let items = Some(self.items(id)?).filter(|items| items.len() <= MOST_DIMENSIONS);
        items.ok_or_else(|| damaged("a tensor has too many dimensions"))?.iter().map(|id| self.size(*id)).collect()
    }

    pub fn entries(&self, id: Id) -> Outcome<&[[Id; 2]]> {
        let Object::Dictionary(items) = &self.all[id] else {
            return Err(Fault::Unsupported("something other than a dictionary".to_owned()));
        };
        Ok(items.as_chunks().0)
    }

    pub fn is_integer(&self, wanted: i128) -> bool {
        matches!(self.all[self.root], Object::Integer(number) if number == wanted)
    }

    /// Whether the pickle is a dictionary in which `key` is true.
    pub fn is_true(&self, key: &str) -> Outcome<bool> {
        let is_set = |&[name, value]: &[Id; 2]| {
            self.text(name).is_ok_and(|name| name == key) && matches!(self.all[value], Object::Integer(1))
        };
        Ok(self.entries(self.root)?.iter().any(is_set))
    }

    pub fn texts(&self) -> Outcome<Vec<&str>> {
        self.items(self.root)?.iter().map(|id| self.text(*id)).collect()
    }

    /// Every storage that the pickle refers to, with its key.
    pub fn storages(&self) -> impl Iterator<Item = Outcome<(&str, Storage)>> {
        let storages = self.all.iter().filter_map(|it| if let Object::Storage(it) = it { Some(*it) } else { None });
        storages.map(|storage| Ok((self.text(storage.key)?, storage)))
    }

    /// The entries of a dictionary of tensors: each one's name, its storage's key, and its place there.
    pub fn tensors(&self) -> Outcome<Vec<(&str, &str, &View)>> {
        let entry = |&[name, value]: &[Id; 2]| match (self.text(name)?, &self.all[value]) {
            (name, Object::Tensor(view)) => Ok((name, self.text(view.storage.key)?, &**view)),
            (name, _) => Err(Fault::Unsupported(format!("an entry `{}` that is not a tensor", name.escape_debug()))),
        };
        self.entries(self.root)?.iter().map(entry).collect()
    }
}

/// What stands for a name of Python's.
pub fn global(module: &str, name: &str) -> Outcome<Object> {
    Ok(match (module, name, STORAGES.iter().find(|(class, _)| *class == name)) {
        ("collections", "OrderedDict", _) => Object::Function(Function::OrderedDict),
        ("torch._utils", "_rebuild_tensor_v2", _) => Object::Function(Function::RebuildTensor),
        ("torch._utils", "_rebuild_parameter" | "_rebuild_parameter_with_state", _) => {
            Object::Function(Function::RebuildParameter)
        }
        ("torch._tensor", "_rebuild_from_type_v2", _) => Object::Function(Function::RebuildFromType),
        ("torch", "Tensor", _) | ("torch.nn.parameter", "Parameter", _) => Object::TensorClass,
        ("torch", _, Some((_, dtype))) => Object::StorageClass(*dtype),
        _ => {
            let name = format!("{module}.{name}");
            return Err(Fault::Unsupported(format!("Python code (`{}`), which ftc never runs", name.escape_debug())));
        }
    })
}
