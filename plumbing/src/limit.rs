//! Streams that fail past a size, so that no input takes more memory than it may.

use std::io::{self, Read, Write};

/// Unlike [`io::Take`], it never passes a part off as the whole.
pub struct Limited<T> {
    pub inner: T,
    limit: u64,
    passed: u64,
}

impl<T> Limited<T> {
    pub fn new(inner: T, limit: u64) -> Self {
        Self { inner, limit, passed: 0 }
    }

    fn count(&mut self, bytes: usize) -> io::Result<usize> {
        self.passed += bytes as u64;
        if self.passed > self.limit {
            let message = format!("it is larger than the limit of {} MiB", self.limit >> 20);
            return Err(io::Error::new(io::ErrorKind::FileTooLarge, message));
        }
        Ok(bytes)
    }
}

impl<R: Read> Limited<R> {
    pub fn into_bytes(mut self) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.read_to_end(&mut bytes).map(|_| bytes)
    }
}

impl<R: Read> Read for Limited<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.inner.read(buffer).and_then(|bytes| self.count(bytes))
    }
}

impl<W: Write> Write for Limited<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.count(bytes.len())?;
        self.inner.write_all(bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}
