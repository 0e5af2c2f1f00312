//! The fast paths that `HALFPASS_CUDA_OFF` can switch off, to time each or to get round a fault in one.

use crate::error::{Error, Result};

const VARIABLE: &str = "HALFPASS_CUDA_OFF";

/// Which are on.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct FastPaths {
    pub attention: bool,
    pub cudnn: bool,
    pub fp8: bool,
    pub graphs: bool,
    pub occupancy: bool,
    pub padding: bool,
    pub prefetch: bool,
}

impl FastPaths {
    pub const ALL: Self = Self {
        attention: true,
        cudnn: true,
        fp8: true,
        graphs: true,
        occupancy: true,
        padding: true,
        prefetch: true,
    };

    pub fn from_environment() -> Result<Self> {
        Self::without(&std::env::var_os(VARIABLE).unwrap_or_default().to_string_lossy())
    }

    fn without(names: &str) -> Result<Self> {
        let mut paths = Self::ALL;
        let Self { attention, cudnn, fp8, graphs, occupancy, padding, prefetch } = &mut paths;
        let mut switches = [
            ("attention", attention),
            ("cudnn", cudnn),
            ("fp8", fp8),
            ("graphs", graphs),
            ("occupancy", occupancy),
            ("padding", padding),
            ("prefetch", prefetch),
        ];
        for name in names.split([',', ' ']).filter(|name| !name.is_empty()) {
            let is_named = |known: &str| [known, "all"].iter().any(|it| it.eq_ignore_ascii_case(name));
            if !switches.iter().any(|(known, _)| is_named(known)) {
                let known = switches.map(|(known, _)| known).join(", ");
                return Err(Error::device(format!("{VARIABLE} names {name:?}; choose from {known}, or all")));
            }
            switches.iter_mut().for_each(|(known, is_on)| **is_on &= !is_named(known));
        }
        Ok(paths)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_named_paths_go_off_and_a_misspelt_one_is_refused() {
        assert_eq!(FastPaths::without("").unwrap(), FastPaths::ALL);
        let expected = FastPaths { cudnn: false, padding: false, ..FastPaths::ALL };
        assert_eq!(FastPaths::without("cuDNN, padding").unwrap(), expected);
        assert!(!FastPaths::without("all").unwrap().graphs);
        let message = FastPaths::without("cudn").unwrap_err().to_string();
        assert!(
            message.starts_with("HALFPASS_CUDA_OFF names \"cudn\"; choose from attention, cudnn"),
            "{message}"
        );
    }
}
