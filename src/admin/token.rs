//! The admin token that refrain generates when `--admin-token` is not set.

use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use uuid::Uuid;

use crate::config::TokenHash;

const TOKEN_FILE_NAME: &str = "admin-token";
const FILE_CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// A random token, and the file from which its owner reads it.
#[derive(Clone)]
pub struct GeneratedToken {
    text: String,
    /// `None` if there is no data directory.
    pub path: Option<PathBuf>,
}

impl GeneratedToken {
    /// Reads the token file in `data_directory`, or creates it. If that fails, the token exists only in
    /// memory: requests are still proxied, and the admin listener still requires the token.
    pub fn load_or_create(data_directory: Option<&Path>) -> Self {
        let text = Uuid::new_v4().simple().to_string();
        let Some(path) = data_directory.map(|directory| directory.join(TOKEN_FILE_NAME)) else {
            return Self { text, path: None };
        };
        let stored_text = read_or_write_token(&path, &text).inspect_err(|error| {
            let path = path.display();
            tracing::warn!(
                "can't write the admin token to {path}: {error}; set --admin-token to use the pages and API"
            );
        });
        Self { text: stored_text.unwrap_or(text), path: Some(path) }
    }

    pub fn to_hash(&self) -> TokenHash {
        TokenHash::from_token(&self.text)
    }

    /// Puts the token into `admin_url` as a password. Unlike a cookie, a browser sends a password only
    /// to the same port, so another account's server on the same host never receives it.
    pub fn format_login_url(&self, admin_url: &str) -> String {
        admin_url.replacen("://", &format!("://admin:{}@", self.text), 1)
    }

    /// Writes the token file again whenever it is missing or empty, as after the data directory was
    /// deleted or the disk was full. Returns only if there is no path.
    pub async fn maintain_file(self) {
        let Some(path) = self.path else { return };
        loop {
            tokio::time::sleep(FILE_CHECK_INTERVAL).await;
            if !fs::metadata(&path).is_ok_and(|metadata| metadata.len() > 0) {
                let _retried_later = read_or_write_token(&path, &self.text);
            }
        }
    }
}

/// Returns the token in the file at `path`. Writes `new_token` first if the file is new or empty, or if
/// other accounts could read it.
fn read_or_write_token(path: &Path, new_token: &str) -> io::Result<String> {
    if path.is_symlink() {
        return Err(io::Error::other("the file is a symbolic link"));
    }
    let mut file = open_private_file(path)?;
    // Replicas that share a data directory and start together must agree on one token.
    file.lock()?;
    let mut contents = String::new();
    let was_exposed = restrict_permissions(&file)?;
    if !was_exposed && file.read_to_string(&mut contents).is_ok() && !contents.trim().is_empty() {
        return Ok(contents.trim().into());
    }
    file.set_len(0)?;
    file.rewind()?;
    file.write_all(format!("{new_token}\n").as_bytes())?;
    Ok(new_token.into())
}

fn open_private_file(path: &Path) -> io::Result<File> {
    let (mut directory_builder, mut options) = (fs::DirBuilder::new(), File::options());
    #[cfg(unix)]
    {
        use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
        directory_builder.mode(0o700);
        options.mode(0o600);
    }
    if let Some(directory) = path.parent() {
        directory_builder.recursive(true).create(directory)?;
    }
    options.read(true).write(true).create(true).truncate(false).open(path)
}

/// Sets mode 0600, and returns whether the group or others had any access before.
#[cfg(unix)]
fn restrict_permissions(file: &File) -> io::Result<bool> {
    use std::os::unix::fs::PermissionsExt;
    let was_exposed = file.metadata()?.permissions().mode() & 0o077 != 0;
    if was_exposed {
        file.set_permissions(fs::Permissions::from_mode(0o600))?;
    }
    Ok(was_exposed)
}

/// On other platforms, the file inherits the access control list of the data directory.
#[cfg(not(unix))]
fn restrict_permissions(_file: &File) -> io::Result<bool> {
    Ok(false)
}
