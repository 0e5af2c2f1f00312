//! A recursive-descent parser for PTX.

use super::{Function, Instruction, Operand, Source, Space, Statement, Type, Variable, lex};
use crate::float::Format;

type Result<T> = std::result::Result<T, String>;

pub fn parse(text: &str) -> Result<Source<'_>> {
    let mut parser = Parser { text, tokens: lex::tokens(text), position: 0 };
    parser.source().map_err(|error| {
        let last = parser.tokens[..parser.position.min(parser.tokens.len())].last();
        let offset = last.map_or(0, |token| parser.offset(token));
        format!("line {}: {error}", text[..offset].matches('\n').count() + 1)
    })
}

struct Parser<'a> {
    text: &'a str,
    tokens: Vec<&'a str>,
    position: usize,
}

impl<'a> Parser<'a> {
    fn offset(&self, token: &str) -> usize {
        token.as_ptr().addr() - self.text.as_ptr().addr()
    }

    fn peek(&self) -> &'a str {
        self.tokens.get(self.position).unwrap_or(&"")
    }

    fn next(&mut self) -> Result<&'a str> {
        self.position += 1;
        self.tokens.get(self.position - 1).copied().ok_or_else(|| "unexpected end of the PTX".to_owned())
    }

    fn eat(&mut self, token: &str) -> bool {
        let found = self.peek() == token;
        self.position += usize::from(found);
        found
    }

    fn expect(&mut self, token: &str) -> Result<()> {
        if self.eat(token) { Ok(()) } else { Err(format!("expected `{token}`, found `{}`", self.peek())) }
    }

    fn skip_past(&mut self, token: &str) -> Result<()> {
        while self.next()? != token {}
        Ok(())
    }

    /// Items separated by commas, up to and including `close`.
    fn list<T>(&mut self, close: &str, item: impl Fn(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let mut items = Vec::new();
        while !self.eat(close) {
            if !items.is_empty() {
                self.expect(",")?;
            }
            items.push(item(self)?);
        }
        Ok(items)
    }

    fn integer(&mut self) -> Result<i64> {
        let negative = self.eat("-");
        let token = self.next()?;
        let digits = token.trim_end_matches('U');
        let value = match digits.split_at_checked(2) {
            Some(("0x" | "0X", digits)) => u64::from_str_radix(digits, 16),
            Some(("0b" | "0B", digits)) => u64::from_str_radix(digits, 2),
            _ => u64::from_str_radix(digits, if digits.starts_with('0') { 8 } else { 10 }),
        };
        let value = value.map_err(|_| format!("expected an integer, found `{token}`"))? as i64;
        Ok(if negative { value.wrapping_neg() } else { value })
    }

    fn source(&mut self) -> Result<Source<'a>> {
        let mut source = Source::default();
        self.expect(".version")?;
        self.next()?;
        while !self.peek().is_empty() {
            match self.next()? {
                ".target" => {
                    let digits = self.next()?.trim_matches(|c: char| !c.is_ascii_digit());
                    source.target = digits.parse().map_err(|_| "unknown target")?;
                    while self.eat(",") {
                        self.next()?;
                    }
                }
                ".address_size" => self.expect("64")?,
                ".visible" | ".extern" | ".weak" | ".common" => {}
                ".section" => self.skip_past("}")?,
                ".pragma" => self.skip_past(";")?,
                kind @ (".entry" | ".func") => source.functions.extend(self.function(kind == ".entry")?),
                _ => {
                    self.position -= 1;
                    source.variables.push(self.variable()?);
                    self.expect(";")?;
                }
            }
        }
        Ok(source)
    }

    /// Gives `None` for a declaration with no body.
    fn function(&mut self, is_kernel: bool) -> Result<Option<Function<'a>>> {
        let results = if self.eat("(") { self.list(")", Self::variable)? } else { Vec::new() };
        let name = self.next()?;
        let parameters = if self.eat("(") { self.list(")", Self::variable)? } else { Vec::new() };
        let (mut max_threads, mut required_block) = (None, None);
        loop {
            match self.next()? {
                ";" => return Ok(None),
                "{" => break,
                ".maxntid" => max_threads = Some(self.block_shape()?.iter().product()),
                ".reqntid" => required_block = Some(self.block_shape()?),
                ".minnctapersm" | ".maxnreg" => self.position += 1,
                ".noreturn" => {}
                ".pragma" => self.skip_past(";")?,
                other => return Err(format!("unsupported directive `{other}`")),
            }
        }
        Ok(Some(Function {
            name,
            is_kernel,
            results,
            parameters,
            max_threads,
            required_block,
            body: self.block()?,
        }))
    }

    fn block_shape(&mut self) -> Result<[u32; 3]> {
        let mut shape = [self.integer()? as u32, 1, 1];
        for size in &mut shape[1..] {
            if self.eat(",") {
                *size = self.integer()? as u32;
            }
        }
        Ok(shape)
    }

    fn variable(&mut self) -> Result<Variable<'a>> {
        let first = self.next()?;
        let space = first.strip_prefix('.').and_then(Space::named);
        let space = space.ok_or_else(|| format!("unsupported directive `{first}`"))?;
        let (mut element, mut align, mut count) = (None, 1, 1);
        while let Some(word) = self.peek().strip_prefix('.') {
            self.position += 1;
            match word {
                "align" => align = self.integer()? as usize,
                "v2" => count = 2,
                "v4" => count = 4,
                // What follows describes the pointee.
                "ptr" => {
                    while self.peek().starts_with('.') {
                        self.position += if self.peek() == ".align" { 2 } else { 1 };
                    }
                }
                _ => element = Some(Type::named(word).ok_or_else(|| format!("unsupported type `.{word}`"))?),
            }
        }
        let element = element.ok_or("a variable needs a type")?;
        let align = align.max(element.bytes() * count);
        let name = self.next()?;
        while self.eat("[") {
            count *= if self.peek() == "]" { 0 } else { self.integer()? as usize };
            self.expect("]")?;
        }
        let initialiser = match self.eat("=").then(|| self.operand()).transpose()? {
            Some(Operand::List(values)) => values,
            single => single.into_iter().collect(),
        };
        let bytes = count.max(initialiser.len()) * element.bytes();
        Ok(Variable { name, space, element, align, bytes, initialiser })
    }

    fn block(&mut self) -> Result<Vec<Statement<'a>>> {
        let mut body = Vec::new();
        loop {
            match self.next()? {
                "}" => return Ok(body),
                "{" => body.push(Statement::Block(self.block()?)),
                ";" => {}
                ".pragma" => self.skip_past(";")?,
                ".reg" => {
                    let ty = self.next()?;
                    let ty = ty
                        .strip_prefix('.')
                        .and_then(Type::named)
                        .ok_or_else(|| format!("unsupported type `{ty}`"))?;
                    body.extend(self.list(";", |parser| parser.register(ty))?);
                }
                label if self.eat(":") => body.push(if self.eat(".branchtargets") {
                    Statement::BranchTargets(label, self.list(";", Self::operand)?)
                } else {
                    Statement::Label(label)
                }),
                directive if directive.starts_with('.') => {
                    self.position -= 1;
                    body.push(Statement::Variable(self.variable()?));
                }
                first => body.push(Statement::Instruction(self.instruction(first)?)),
            }
        }
    }

    fn register(&mut self, ty: Type) -> Result<Statement<'a>> {
        let name = self.next()?;
        if !self.eat("<") {
            return Ok(Statement::Register(name, ty));
        }
        let count = self.integer()? as u64;
        self.expect(">")?;
        Ok(Statement::Registers(name, count, ty))
    }

    fn instruction(&mut self, first: &'a str) -> Result<Instruction<'a>> {
        let (guard, opcode) =
            if first == "@" { (Some(self.operand()?), self.next()?) } else { (None, first) };
        let operands = self.list(";", Self::operand)?;
        let text = &self.text[self.offset(first)..self.offset(self.tokens[self.position - 1])];
        Ok(Instruction { guard, opcode, operands, text })
    }

    fn operand(&mut self) -> Result<Operand<'a>> {
        if self.peek().starts_with(|c: char| c == '-' || c.is_ascii_digit()) {
            return self.number();
        }
        Ok(match self.next()? {
            "{" => Operand::List(self.list("}", Self::operand)?),
            "(" => Operand::List(self.list(")", Self::operand)?),
            "!" => Operand::Not(self.next()?),
            "[" => {
                let address = self.operand()?;
                self.expect("]")?;
                Operand::Address(Box::new(address))
            }
            name if self.eat("|") => Operand::Pair(Box::new([Operand::Name(name, 0), self.operand()?])),
            mut name => {
                if name == "generic" && self.eat("(") {
                    name = self.next()?;
                    self.expect(")")?;
                }
                Operand::Name(name, if self.eat("+") || self.peek() == "-" { self.integer()? } else { 0 })
            }
        })
    }

    fn number(&mut self) -> Result<Operand<'a>> {
        let start = self.position;
        let sign = if self.eat("-") { -1.0 } else { 1.0 };
        let token = self.next()?;
        let (format, bits) = match token.split_at_checked(2) {
            Some(("0f" | "0F", digits)) if sign > 0.0 => (Format::F32, u64::from_str_radix(digits, 16).ok()),
            Some(("0d" | "0D", digits)) if sign > 0.0 => (Format::F64, u64::from_str_radix(digits, 16).ok()),
            _ if token.contains('.') => (Format::F64, token.parse().ok().map(|x: f64| (sign * x).to_bits())),
            _ => {
                self.position = start;
                return self.integer().map(Operand::Integer);
            }
        };
        Ok(Operand::Float(format, bits.ok_or_else(|| format!("malformed number `{token}`"))?))
    }
}
