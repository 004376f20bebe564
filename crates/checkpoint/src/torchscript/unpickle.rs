//! Reads the pickle in which libtorch writes a module's attributes.
//!
//! `pytorch-reader` refuses TorchScript's classes, and tch gives a module's parameters but not its buffers. libtorch's
//! own pickler uses a small part of the protocol, and that part is all that is read here. Nothing is ever called.

use std::collections::HashMap;

use pytorch_reader::OpCode;

const EMPTY_STACK: &str = "the pickle takes more objects than it has made";

/// An index into [`Pickle::objects`]. With indices, neither sharing nor deep nesting costs anything.
pub type Id = usize;

pub enum Object<'p> {
    Int(i64),
    /// A string, or the name of a class or a function without its module.
    Text(&'p str),
    /// A tuple or a list. A storage is the tuple that identifies it.
    Sequence(Vec<Id>),
    /// A dict's keys and values, in turns.
    Dict(Vec<Id>),
    Call {
        function: Id,
        arguments: Id,
    },
    /// An instance of a class, such as a module.
    Instance {
        state: Id,
    },
    /// A value that can neither be nor describe a tensor.
    Other,
}

pub struct Pickle<'p> {
    pub objects: Vec<Object<'p>>,
    pub root: Id,
}

#[derive(Default)]
struct Machine<'p> {
    input: &'p [u8],
    objects: Vec<Object<'p>>,
    stack: Vec<Id>,
    /// The stack's length at each open mark.
    marks: Vec<usize>,
    memo: HashMap<u32, Id>,
}

type Result<T> = std::result::Result<T, String>;

pub fn unpickle(input: &[u8]) -> Result<Pickle<'_>> {
    let mut machine = Machine { input, ..Machine::default() };
    loop {
        let [byte] = machine.bytes()?;
        match OpCode::try_from(byte).map_err(|_| format!("{byte:#x} is no pickle opcode"))? {
            OpCode::Stop => return Ok(Pickle { root: machine.pop()?, objects: machine.objects }),
            opcode => machine.step(opcode)?,
        }
    }
}

impl<'p> Machine<'p> {
    fn step(&mut self, opcode: OpCode) -> Result<()> {
        match opcode {
            OpCode::Proto => _ = self.take(1)?,
            OpCode::Mark => self.marks.push(self.stack.len()),
            // The identifier stands for the storage.
            OpCode::BinPersId => {}
            OpCode::BinPut | OpCode::LongBinPut => {
                let key = self.memo_key(matches!(opcode, OpCode::LongBinPut))?;
                self.memo.insert(key, self.top()?);
            }
            OpCode::BinGet | OpCode::LongBinGet => {
                let key = self.memo_key(matches!(opcode, OpCode::LongBinGet))?;
                self.stack.push(*self.memo.get(&key).ok_or("the pickle refers to an object that it never made")?);
            }
            OpCode::Appends | OpCode::SetItems => {
                let items = self.pop_to_mark()?;
                let container = self.top()?;
                match &mut self.objects[container] {
                    Object::Sequence(own) | Object::Dict(own) => own.extend(items),
                    _ => return Err("the pickle adds items to what is no list or dict".into()),
                }
            }
            OpCode::Build => {
                let state = self.pop()?;
                let instance = self.top()?;
                self.objects[instance] = Object::Instance { state };
            }
            _ => {
                let object = self.make(opcode)?;
                self.stack.push(self.objects.len());
                self.objects.push(object);
            }
        }
        Ok(())
    }

    /// The object that an opcode puts on the stack.
    fn make(&mut self, opcode: OpCode) -> Result<Object<'p>> {
        Ok(match opcode {
            OpCode::None | OpCode::NewTrue | OpCode::NewFalse => Object::Other,
            OpCode::BinFloat => {
                self.take(8)?;
                Object::Other
            }
            OpCode::BinInt1 => Object::Int(u8::from_le_bytes(self.bytes()?).into()),
            OpCode::BinInt2 => Object::Int(u16::from_le_bytes(self.bytes()?).into()),
            OpCode::BinInt => Object::Int(i32::from_le_bytes(self.bytes()?).into()),
            OpCode::Long1 => match self.bytes()? {
                [8] => Object::Int(i64::from_le_bytes(self.bytes()?)),
                [length] => return Err(format!("libtorch does not write integers of {length} bytes")),
            },
            OpCode::BinUnicode => {
                let length = u32::from_le_bytes(self.bytes()?);
                // TorchScript's strings may hold any bytes.
                str::from_utf8(self.take(length as usize)?).map_or(Object::Other, Object::Text)
            }
            OpCode::Global => {
                let _module = self.line()?;
                Object::Text(self.line()?)
            }
            OpCode::EmptyDict => Object::Dict(Vec::new()),
            OpCode::EmptyTuple | OpCode::EmptyList => Object::Sequence(Vec::new()),
            OpCode::Tuple1 => Object::Sequence(self.pop_several(1)?),
            OpCode::Tuple2 => Object::Sequence(self.pop_several(2)?),
            OpCode::Tuple3 => Object::Sequence(self.pop_several(3)?),
            OpCode::Tuple => Object::Sequence(self.pop_to_mark()?),
            OpCode::Reduce | OpCode::NewObj => {
                let arguments = self.pop()?;
                Object::Call { function: self.pop()?, arguments }
            }
            other => return Err(format!("libtorch does not write the pickle opcode {other:?}")),
        })
    }

    fn take(&mut self, length: usize) -> Result<&'p [u8]> {
        Ok(self.input.split_off(..length).ok_or("the pickle ends early")?)
    }

    fn bytes<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        bytes.copy_from_slice(self.take(N)?);
        Ok(bytes)
    }

    fn line(&mut self) -> Result<&'p str> {
        let length = self.input.iter().position(|&byte| byte == b'\n').ok_or("the pickle ends early")?;
        let line = self.take(length + 1)?;
        str::from_utf8(&line[..length]).map_err(|cause| cause.to_string())
    }

    fn memo_key(&mut self, is_long: bool) -> Result<u32> {
        Ok(if is_long { u32::from_le_bytes(self.bytes()?) } else { u8::from_le_bytes(self.bytes()?).into() })
    }

    fn top(&self) -> Result<Id> {
        Ok(*self.stack.last().ok_or(EMPTY_STACK)?)
    }

    fn pop(&mut self) -> Result<Id> {
        Ok(self.stack.pop().ok_or(EMPTY_STACK)?)
    }

    fn pop_several(&mut self, count: usize) -> Result<Vec<Id>> {
        let first = self.stack.len().checked_sub(count).ok_or(EMPTY_STACK)?;
        Ok(self.stack.split_off(first))
    }

    fn pop_to_mark(&mut self) -> Result<Vec<Id>> {
        let mark = self.marks.pop().ok_or(EMPTY_STACK)?;
        self.pop_several(self.stack.len().checked_sub(mark).ok_or(EMPTY_STACK)?)
    }
}
