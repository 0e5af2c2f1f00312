//! The text of a function that is being written, with its arguments.

use super::Argument;
use crate::backend::Address;

#[derive(Default)]
pub(super) struct Code {
    text: String,
    depth: usize,
    arguments: Vec<Argument>,
}

impl Code {
    pub fn line(&mut self, text: impl AsRef<str>) {
        self.text.extend(["    ".repeat(self.depth + 1).as_str(), text.as_ref(), "\n"]);
    }

    pub fn open(&mut self, head: impl AsRef<str>) {
        self.line(format!("{} {{", head.as_ref()));
        self.depth += 1;
    }

    pub fn close(&mut self) {
        self.depth -= 1;
        self.line("}");
    }

    /// Adds an argument, and returns how the code finds it.
    pub fn argument(&mut self, argument: Argument) -> String {
        self.arguments.push(argument);
        format!("arg[{}]", self.arguments.len() - 1)
    }

    pub fn pointer(&mut self, element: &str, address: Address) -> String {
        format!("global<{element}>({})", self.argument(Argument::Pointer(address)))
    }

    pub fn finish(self) -> (String, Vec<Argument>) {
        (self.text, self.arguments)
    }
}
