//! The trait that each dialect implements.

use super::detect::ShapeDetector;
use super::read::RequestReader;
use super::reply::ReplyCodec;
use super::write::RequestWriter;

/// The behaviour of one dialect. No method has a default, so a new dialect does not compile until it has all of them.
pub trait WireFormat: ShapeDetector + RequestReader + RequestWriter + ReplyCodec {}
