//! Random text, images and ids, so that no proxy can serve a request from an earlier result.

use std::fmt::Write;

use base64::prelude::{BASE64_STANDARD, Engine};

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Alphabet {
    /// Text that resembles source code, including quotes and line breaks.
    #[default]
    Ascii,
    NonAscii,
    /// `NonAscii` text serialized with `\u` escapes, as Python's `json` module does.
    Escaped,
}

const ASCII_WORDS: &str = "def |total|(rows):\n    |for row in |ledger|.get(\"amount\")| += |if not |None|:\n        \
    |# keep the order\n|yield |[index]|, |raise KeyError|\\d+";
const NON_ASCII_WORDS: &str = "请求已经完成，|ファイルを読む。|Größe |данные |결과 |σφάλμα |🙂 |déjà vu |الملف |\n";

impl Alphabet {
    pub fn generate_text(self, rng: &mut fastrand::Rng, bytes: usize) -> String {
        let words: Vec<&str> = if self == Self::Ascii { ASCII_WORDS } else { NON_ASCII_WORDS }.split('|').collect();
        let mut text = String::with_capacity(bytes + 32);
        while text.len() < bytes {
            text += words[rng.usize(..words.len())];
        }
        text
    }

    pub fn escape_json(self, json: String) -> String {
        if self != Self::Escaped {
            return json;
        }
        let mut escaped = String::new();
        for code_unit in json.encode_utf16() {
            match u8::try_from(code_unit) {
                Ok(byte) if byte.is_ascii() => escaped.push(byte.into()),
                _ => write!(escaped, "\\u{code_unit:04x}").expect("writing to a String cannot fail"),
            }
        }
        escaped
    }
}

pub fn generate_image_url(rng: &mut fastrand::Rng, bytes: usize) -> String {
    let mut content = vec![0; bytes];
    rng.fill(&mut content);
    format!("data:image/png;base64,{}", BASE64_STANDARD.encode(content))
}

pub fn generate_id(prefix: &str) -> String {
    format!("{prefix}{:016x}", fastrand::u64(..))
}
