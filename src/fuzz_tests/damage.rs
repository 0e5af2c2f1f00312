//! Seeded damage to the bytes of a file, or to the values of a JSON document.

use serde_json::{Value, json};

const WORDS: [&[u8]; 12] = [
    b"-1",
    b"0",
    b"9223372036854775807",
    b"1e39",
    b"[]",
    b"\"\"",
    b"null",
    b"\xFF\xFF\xFF\xFF",
    b",",
    b"\n",
    b"\"",
    b"\0",
];

/// SplitMix64.
pub struct Random(pub u64);

impl Random {
    pub fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9E37_79B9_7F4A_7C15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
        (mixed ^ mixed >> 31) as usize % bound.max(1)
    }

    pub fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())].clone()
    }
}

pub fn bytes(bytes: &mut Vec<u8>, random: &mut Random) {
    // Headers matter most, so half of the changes fall near the start.
    let reach = if random.below(2) == 0 { bytes.len() } else { bytes.len().min(1024) };
    let at = random.below(reach);
    let end = bytes.len().min(at + 1 + random.below(16));
    let word = WORDS[random.below(WORDS.len())];
    match random.below(12) {
        _ if bytes.is_empty() => {}
        0 => bytes.truncate(at),
        1 => drop(bytes.drain(at..end)),
        2 => drop(bytes.splice(at..at, bytes[at..end].to_vec())),
        3 => drop(bytes.splice(at..end, word.to_vec())),
        4..=6 => bytes[at] ^= 1 << random.below(8),
        7 => bytes[at] = random.below(256) as u8,
        // These keep text well-formed, and protobuf's small numbers in place, so that they reach the verifier.
        8 | 9 => bytes[at..]
            .iter_mut()
            .filter(|byte| **byte < 8)
            .take(1)
            .for_each(|byte| *byte = random.below(8) as u8),
        _ => {
            let digit = bytes[at..].iter().position(u8::is_ascii_digit).map_or(at, |offset| at + offset);
            bytes.splice(digit..=digit, WORDS[random.below(4)].to_vec());
        }
    }
}

/// Keeps the document well-formed, so that the damage gets past the parser.
pub fn values(bytes: &mut Vec<u8>, random: &mut Random) {
    let mut document: Value = serde_json::from_slice(bytes).unwrap();
    let mut places = Vec::new();
    list_places(&document, String::new(), &mut places);
    let place = random.pick(&places);
    // A value from a place of the same kind, such as another op's input, is often accepted.
    let kind = |place: &str| place.rsplit('/').find(|key| key.parse::<usize>().is_err()).map(str::to_owned);
    let alike = |other: &&String| {
        kind(other) == kind(&place) && other.ends_with(char::is_numeric) == place.ends_with(char::is_numeric)
    };
    let kin: Vec<_> = places.iter().filter(alike).map(String::as_str).collect();
    let borrowed = document.pointer(random.pick(&kin)).unwrap().clone();
    let numbers = [0, 1, -1, 2, -2, 3, 7, 65536, i32::MAX.into(), i32::MIN.into(), i64::MAX, i64::MIN];
    match (document.pointer_mut(&place).unwrap(), random.below(4)) {
        (Value::Array(items), choice @ 1..) if !items.is_empty() => {
            let (one, other) = (random.below(items.len()), random.below(items.len()));
            match choice {
                1 => drop(items.remove(one)),
                2 => items.insert(other, items[one].clone()),
                _ => items.swap(one, other),
            }
        }
        (Value::Object(keys), 1) if !keys.is_empty() => {
            let key = keys.keys().nth(random.below(keys.len())).unwrap().clone();
            keys.shift_remove(&key);
        }
        (Value::Bool(flag), _) => *flag = !*flag,
        (number @ Value::Number(_), 1) => *number = json!(random.pick(&[1e-30, 1e30, -0.5, 1e300])),
        (number @ Value::Number(_), 2..) => *number = json!(random.pick(&numbers)),
        (Value::String(word), _) if place.ends_with("dtype") => {
            *word = random.pick(&["fp16", "bf16", "fp32", "fp64", "int32", "int64", "uint8", "bool"]).into();
        }
        (value, _) => *value = borrowed,
    }
    *bytes = document.to_string().into_bytes();
}

/// The JSON pointer of every value. Arrays count several times, so that ops and variables move often.
fn list_places(value: &Value, place: String, places: &mut Vec<String>) {
    match value {
        Value::Array(items) => {
            places.extend(std::iter::repeat_n(place.clone(), items.len().min(20) / 2));
            for (index, item) in items.iter().enumerate() {
                list_places(item, format!("{place}/{index}"), places);
            }
        }
        Value::Object(keys) => {
            for (key, item) in keys.iter().filter(|(key, _)| !key.contains(['/', '~'])) {
                list_places(item, format!("{place}/{key}"), places);
            }
        }
        _ => {}
    }
    places.push(place);
}
