//! One level of a JSON object, parsed for reading and editing.

use std::borrow::Cow;

use super::value::Json;

/// The members of an object in source order. Keys and values keep their source bytes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Object(Vec<(Json, Json)>);

impl Object {
    pub fn new() -> Self {
        Self::default()
    }

    /// Returns the value of `key`. If the key is duplicated, the last one wins, as in the parsers that
    /// providers use.
    pub fn get(&self, key: &str) -> Option<&Json> {
        self.0.iter().rev().find(|(member_key, _)| member_key.equals_str(key)).map(|(_, value)| value)
    }

    /// Returns the value of `key`, unless it is null or empty.
    pub fn get_non_empty(&self, key: &str) -> Option<&Json> {
        self.get(key).filter(|value| !value.is_null_or_empty())
    }

    pub fn get_text(&self, key: &str) -> Option<Cow<'_, str>> {
        self.get(key)?.to_text()
    }

    /// Replaces the value of `key` without changing the member order, or appends a new member.
    pub fn set(&mut self, key: &str, value: impl Into<Json>) {
        match self.0.iter_mut().rev().find(|(member_key, _)| member_key.equals_str(key)) {
            Some((_, old_value)) => *old_value = value.into(),
            None => self.push(Json::from_value(key), value.into()),
        }
    }

    pub fn with(mut self, key: &str, value: impl Into<Json>) -> Self {
        self.set(key, value);
        self
    }

    pub fn with_optional(self, key: &str, value: Option<impl Into<Json>>) -> Self {
        match value {
            Some(value) => self.with(key, value),
            None => self,
        }
    }

    /// Appends a member. `key` must be a JSON string.
    pub fn push(&mut self, key: Json, value: Json) {
        self.0.push((key, value));
    }

    pub fn remove(&mut self, key: &str) -> Option<Json> {
        self.0.extract_if(.., |(member_key, _)| member_key.equals_str(key)).last().map(|(_, value)| value)
    }

    /// Renames each member named `old_key` without changing the member order.
    pub fn rename(&mut self, old_key: &str, new_key: &str) {
        for (key, _) in self.0.iter_mut().filter(|(member_key, _)| member_key.equals_str(old_key)) {
            *key = Json::from_value(new_key);
        }
    }

    pub fn retain(&mut self, mut predicate: impl FnMut(&Json, &Json) -> bool) {
        self.0.retain(|(key, value)| predicate(key, value));
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Json, &Json)> {
        self.0.iter().map(|(key, value)| (key, value))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl FromIterator<(Json, Json)> for Object {
    fn from_iter<I: IntoIterator<Item = (Json, Json)>>(members: I) -> Self {
        Self(members.into_iter().collect())
    }
}

impl From<Object> for Json {
    fn from(object: Object) -> Self {
        let size: usize = object.iter().map(|(key, value)| key.0.len() + value.0.len() + ":,".len()).sum();
        let mut buffer = Vec::with_capacity(size + "{}".len());
        buffer.push(b'{');
        for (key, value) in object.iter() {
            if buffer.len() > 1 {
                buffer.push(b',');
            }
            buffer.extend_from_slice(&key.0);
            buffer.push(b':');
            buffer.extend_from_slice(&value.0);
        }
        buffer.push(b'}');
        Json(buffer.into())
    }
}
