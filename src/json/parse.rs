//! The methods of [`Json`] that run the parser.

use bytes::Bytes;
use serde::Deserialize;

use super::cursor::{Cursor, JsonSyntaxError};
use super::node::Node;
use super::object::Object;
use super::value::Json;

impl Json {
    /// Validates that `bytes` contain exactly one JSON value.
    pub fn parse(bytes: impl Into<Bytes>) -> Result<Self, JsonSyntaxError> {
        let bytes = bytes.into();
        let mut cursor = Cursor::new(&bytes);
        let value = cursor.parse_value()?;
        cursor.expect_end()?;
        Ok(value)
    }

    /// Parses the members of an object. The result is empty for any other value.
    pub fn to_object(&self) -> Object {
        let mut object = Object::new();
        let _not_an_object = Cursor::from_validated(&self.0).parse_object(|key, cursor| {
            object.push(key, cursor.parse_value()?);
            Ok::<_, JsonSyntaxError>(())
        });
        object
    }

    /// Parses the elements of an array. The result is empty for any other value.
    pub fn to_elements(&self) -> Vec<Json> {
        let mut elements = Vec::new();
        let _not_an_array = Cursor::from_validated(&self.0).parse_array(|cursor| {
            elements.push(cursor.parse_value()?);
            Ok::<_, JsonSyntaxError>(())
        });
        elements
    }

    /// Returns the value at a dot-separated `path` of keys and indexes, such as `choices.0.usage`.
    pub fn get_path(&self, path: &str) -> Option<Json> {
        path.split('.').try_fold(self.clone(), |value, segment| match segment.parse::<usize>() {
            Ok(index) if value.is_array() => value.to_elements().into_iter().nth(index),
            _ => value.to_object().get(segment).cloned(),
        })
    }

    /// Parses the value into a complete tree.
    pub fn to_node(&self) -> Node<'_> {
        Cursor::from_json(self).parse_node().unwrap_or_default()
    }
}

impl<'de> Deserialize<'de> for Json {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let raw = Box::<serde_json::value::RawValue>::deserialize(deserializer)?;
        Self::parse(Box::<str>::from(raw).into_string()).map_err(serde::de::Error::custom)
    }
}
