//! Reasoning signatures and encrypted content. They are random strings, and a mock accepts only those that it
//! issued.

use std::collections::{HashMap, HashSet};

#[derive(Default)]
pub struct SignatureRegistry {
    issued: HashMap<String, SignedReasoning>,
    /// The ids of the replies that contained reasoning.
    replies_with_reasoning: HashSet<String>,
}

pub struct SignedReasoning {
    pub reply_id: String,
    pub reasoning: String,
    pub binding: PrefixBinding,
}

/// Identifies the conversation prefix under which a reasoning block was generated.
#[derive(Clone, Default)]
pub struct PrefixBinding {
    /// A hash of the prompt before the block, excluding reasoning.
    pub prefix: u64,
    /// Hashes of the signatures of the preceding reasoning blocks.
    pub signature_hashes: Vec<u64>,
}

impl SignatureRegistry {
    pub fn issue(&mut self, signed: SignedReasoning) -> String {
        let signature = super::generate_id("", 96);
        self.replies_with_reasoning.insert(signed.reply_id.clone());
        self.issued.insert(signature.clone(), signed);
        signature
    }

    pub fn get(&self, signature: &str) -> Option<&SignedReasoning> {
        self.issued.get(signature)
    }

    pub fn has_reasoning(&self, reply_id: &str) -> bool {
        self.replies_with_reasoning.contains(reply_id)
    }
}

impl PrefixBinding {
    /// Returns whether the block is still valid under the prefix `current`. The oldest reasoning blocks may be
    /// removed; removing a later one, or inserting one that was absent at generation, invalidates the block.
    pub fn is_valid_under(&self, current: &Self) -> bool {
        self.prefix == current.prefix && self.signature_hashes.ends_with(&current.signature_hashes)
    }
}
