//! The dotted words after an opcode. Each must be taken by someone, or the instruction is refused.

use super::Result;
use crate::float::Rounding;
use crate::ptx::{Space, Type};

pub struct Modifiers<'a>(Vec<&'a str>);

impl<'a> Modifiers<'a> {
    /// Splits `ld.global.f32` into `ld` and the rest.
    pub fn split(opcode: &'a str) -> (&'a str, Self) {
        let mut words = opcode.split('.');
        (words.next().unwrap_or_default(), Self(words.collect()))
    }

    /// Takes the first word that `meaning` knows.
    pub fn take<T>(&mut self, meaning: impl Fn(&'a str) -> Option<T>) -> Option<T> {
        let (index, value) =
            self.0.iter().enumerate().find_map(|(index, word)| Some((index, meaning(word)?)))?;
        self.0.remove(index);
        Some(value)
    }

    pub fn one_of(&mut self, words: &[&str]) -> Option<&'a str> {
        self.take(|word| words.contains(&word).then_some(word))
    }

    pub fn choose<T: Copy>(&mut self, table: &[(&str, T)]) -> Option<T> {
        self.take(|word| table.iter().find(|entry| entry.0 == word).map(|entry| entry.1))
    }

    pub fn has(&mut self, word: &str) -> bool {
        self.one_of(&[word]).is_some()
    }

    pub fn ty(&mut self) -> Result<Type> {
        self.take(Type::named).ok_or_else(|| "missing or unsupported type".to_owned())
    }

    pub fn space(&mut self) -> Space {
        self.take(Space::named).unwrap_or(Space::Generic)
    }

    pub fn rounding(&mut self) -> Option<Rounding> {
        use Rounding::*;
        self.choose(&[("rn", Nearest), ("rz", Zero), ("rm", Down), ("rp", Up)])
    }

    pub fn integer_rounding(&mut self) -> Option<Rounding> {
        use Rounding::*;
        self.choose(&[("rni", Nearest), ("rzi", Zero), ("rmi", Down), ("rpi", Up)])
    }

    /// Takes a memory ordering and its scope, and says whether there was one.
    pub fn ordering(&mut self) -> bool {
        self.one_of(&["cta", "gl", "gpu", "sys"]);
        self.one_of(&["volatile", "relaxed", "acquire", "release", "acq_rel", "sc"]).is_some()
    }

    pub fn finish(self) -> Result {
        self.0.first().map_or(Ok(()), |word| Err(format!("unsupported modifier `.{word}`")))
    }
}
