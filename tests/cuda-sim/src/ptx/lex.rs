//! Splits PTX into words and punctuation, dropping comments and debug lines.

pub fn tokens(text: &str) -> Vec<&str> {
    let mut tokens = Vec::new();
    let mut rest = text.trim_start();
    while let Some(first) = rest.chars().next() {
        let through = |end: &str| rest[1..].find(end).map_or(rest.len(), |at| 1 + at + end.len());
        let len = match first {
            '/' if rest.starts_with("//") => through("\n"),
            '/' if rest.starts_with("/*") => through("*/"),
            '"' => through("\""),
            _ => word_len(rest.as_bytes()).max(first.len_utf8()),
        };
        let len = match &rest[..len] {
            ".loc" | ".file" => through("\n"),
            comment if comment.starts_with('/') && len > 1 => len,
            token => {
                tokens.push(token);
                len
            }
        };
        rest = rest[len..].trim_start();
    }
    tokens
}

fn word_len(bytes: &[u8]) -> usize {
    let mut len = 0;
    loop {
        match bytes[len..] {
            [b':', b':', ..] => len += 2,
            // Inline assembly may run directives together, as in `.reg.b32`.
            [b'.', ..] if len > 0 && bytes[0] == b'.' => return len,
            [b'%', ..] if len > 0 => return len,
            [byte, ..] if byte.is_ascii_alphanumeric() || b"_$%.".contains(&byte) => len += 1,
            _ => return len,
        }
    }
}
