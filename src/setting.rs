//! How messages name a setting, so that each front end can spell it as its users type it.
//!
//! A message holds the name between two of Unicode's noncharacters, which exist for such internal marks.

use crate::text::escape_controls;

const OPEN: char = '\u{FDD0}';
const CLOSE: char = '\u{FDD1}';

/// Writes a setting as a front end's users type it, given its name, such as `loss_scale`, and perhaps a value.
///
/// ```
/// let as_flag: halfpass::Spelling = |name, value| {
///     format!("--{}{}", name.replace('_', "-"), value.map_or(String::new(), |value| format!(" {value}")))
/// };
/// let error = "fast".parse::<halfpass::LossScale>().unwrap_err();
/// assert!(error.to_string().starts_with("`loss_scale` is"));
/// assert!(error.spelled(as_flag).starts_with("--loss-scale is"));
/// ```
pub type Spelling = fn(&str, Option<&str>) -> String;

/// The library's own spelling.
pub(crate) fn plainly(name: &str, value: Option<&str>) -> String {
    value.map_or_else(|| format!("`{name}`"), |value| format!("`{name}={value}`"))
}

/// The spelling for a message that is to become part of another.
#[cfg(feature = "run")]
pub(crate) fn marked(name: &str, value: Option<&str>) -> String {
    value.map_or_else(|| setting(name), |value| setting_at(name, value))
}

/// A setting, for use in a message.
pub(crate) fn setting(name: &str) -> String {
    format!("{OPEN}{name}{CLOSE}")
}

/// A setting with a value, for use in a message.
pub(crate) fn setting_at(name: &str, value: impl std::fmt::Display) -> String {
    setting(&format!("{name}={value}"))
}

/// The names of the settings in a message.
pub(crate) fn named_in(message: &str) -> impl Iterator<Item = &str> {
    message.split(OPEN).skip(1).filter_map(|rest| rest.split(['=', CLOSE]).next())
}

/// A message as people get to see it: on one line, with its settings spelt out.
pub(crate) fn spell(message: &str, spelling: Spelling) -> String {
    let mut parts = message.split(OPEN);
    let mut spelt = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let Some((marked, rest)) = part.split_once(CLOSE) else {
            spelt.extend([OPEN.encode_utf8(&mut [0; 4]), part]);
            continue;
        };
        spelt += &match marked.split_once('=') {
            Some((name, value)) => spelling(name, Some(value)),
            None => spelling(marked, None),
        };
        spelt += rest;
    }
    escape_controls(&spelt).into_owned()
}
