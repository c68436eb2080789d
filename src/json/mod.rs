//! JSON that preserves its source bytes.
//!
//! A `serde_json::Value` reformats numbers and rejects lone surrogates, and building one for a whole
//! conversation is too slow for every request. [`Json`] is a shared slice of valid JSON that is parsed
//! one level at a time.

mod cursor;
mod node;
mod object;
mod parse;
mod value;

pub use cursor::{Cursor, JsonSyntaxError, MAX_DEPTH};
pub use node::Node;
pub use object::Object;
pub use value::Json;

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_json(source: &str) -> Json {
        Json::parse(source.to_owned()).unwrap()
    }

    #[test]
    fn editing_preserves_number_and_escape_formatting() {
        let mut object = parse_json(r#" {"b": 1.50, "\u0061": [1e2, "\ud83d"], "c": 0} "#).to_object();
        object.remove("c");
        assert!(object.get("a").is_some());
        assert_eq!(Json::from(object).to_source(), r#"{"b":1.50,"\u0061":[1e2, "\ud83d"]}"#);
    }

    #[test]
    fn text_with_a_lone_surrogate_is_decoded() {
        assert_eq!(parse_json(r#""a\n\u00ef""#).to_text().unwrap(), "a\nï");
        assert!(parse_json(r#""x\ud83d""#).to_text().unwrap().starts_with("x\u{fffd}"));
        assert_eq!(parse_json("[1]").to_text(), None);
    }

    #[test]
    fn invalid_json_is_rejected() {
        for invalid_source in
            ["", "{", "[1,]", r#"{"a":1,}"#, r#"{"a" 1}"#, "{1:2}", "01", "tru", "1 2", "\"\n\"", r#""\x""#]
        {
            assert!(Json::parse(invalid_source).is_err(), "{invalid_source}");
        }
        assert!(Json::parse(&b"\"\xff\""[..]).is_err());
        assert_eq!(Json::parse("[".repeat(100_000)), Err(JsonSyntaxError::TooDeep));
    }

    #[test]
    fn paths_can_index_arrays() {
        assert_eq!(parse_json(r#"{"a":[{"b":7}]}"#).get_path("a.0.b"), Some(parse_json("7")));
    }
}
