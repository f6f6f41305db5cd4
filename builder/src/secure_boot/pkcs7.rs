//! PKCS #7 signatures in DER, in the few shapes that firmware and Linux read.

use anyhow::Result;
use kiln_spec::digest::Digest;

use super::Key;

const INTEGER: u8 = 0x02;
const OCTETS: u8 = 0x04;
const OID: u8 = 0x06;
const SEQUENCE: u8 = 0x30;
const SET: u8 = 0x31;
const FIELD_0: u8 = 0xa0;
const NULL: &[u8] = &[5, 0];
const VERSION: &[u8] = &[INTEGER, 1, 1];

const SHA256: &[u8] = b"\x60\x86\x48\x01\x65\x03\x04\x02\x01";
const RSA: &[u8] = b"\x2a\x86\x48\x86\xf7\x0d\x01\x01\x01";
const DATA: &[u8] = b"\x2a\x86\x48\x86\xf7\x0d\x01\x07\x01";
const SIGNED_DATA: &[u8] = b"\x2a\x86\x48\x86\xf7\x0d\x01\x07\x02";
const CONTENT_TYPE: &[u8] = b"\x2a\x86\x48\x86\xf7\x0d\x01\x09\x03";
const MESSAGE_DIGEST: &[u8] = b"\x2a\x86\x48\x86\xf7\x0d\x01\x09\x04";
const INDIRECT_DATA: &[u8] = b"\x2b\x06\x01\x04\x01\x82\x37\x02\x01\x04";
const PE_IMAGE: &[u8] = b"\x2b\x06\x01\x04\x01\x82\x37\x02\x01\x0f";

/// Authenticode's `SpcPeImageData`, with no flags and an empty file name.
const NO_DETAILS: &[u8] = b"\x30\x09\x03\x01\x00\xa0\x04\xa2\x02\x80\x00";

/// The Authenticode signature of a program that has `digest`.
pub fn of_program(key: &Key, digest: Digest) -> Result<Vec<u8>> {
    let kind = der(SEQUENCE, &[&der(OID, &[PE_IMAGE]), NO_DETAILS]);
    let content = [kind, der(SEQUENCE, &[&algorithm(SHA256), &der(OCTETS, &[&digest.0])])].concat();
    let attribute = |oid, value: Vec<u8>| der(SEQUENCE, &[&der(OID, &[oid]), &der(SET, &[&value])]);
    let attributes = [
        attribute(CONTENT_TYPE, der(OID, &[INDIRECT_DATA])),
        attribute(MESSAGE_DIGEST, der(OCTETS, &[&Digest::of(&content).0])),
    ]
    .concat();
    let signer = signer(key, &der(FIELD_0, &[&attributes]), &der(SET, &[&attributes]))?;
    let content = typed(INDIRECT_DATA, &der(SEQUENCE, &[&content]));
    Ok(wrapped(&signed_data(&content, Some(key), &signer)))
}

/// A bare `SignedData` over `message`, which it does not hold. It has no attributes.
pub fn detached(key: &Key, message: &[u8], with_certificate: bool) -> Result<Vec<u8>> {
    let content = der(SEQUENCE, &[&der(OID, &[DATA])]);
    Ok(signed_data(&content, with_certificate.then_some(key), &signer(key, &[], message)?))
}

/// A `SignedData` inside its `ContentInfo`.
pub fn wrapped(signed_data: &[u8]) -> Vec<u8> {
    typed(SIGNED_DATA, signed_data)
}

fn signed_data(content: &[u8], certified: Option<&Key>, signer: &[u8]) -> Vec<u8> {
    let certificates = certified.map_or_default(|key| der(FIELD_0, &[&key.certificate]));
    der(SEQUENCE, &[VERSION, &der(SET, &[&algorithm(SHA256)]), content, &certificates, &der(SET, &[signer])])
}

fn signer(key: &Key, attributes: &[u8], message: &[u8]) -> Result<Vec<u8>> {
    let (_, certificate) = x509_parser::parse_x509_certificate(&key.certificate)?;
    let name = der(SEQUENCE, &[certificate.issuer().as_raw(), &der(INTEGER, &[certificate.raw_serial()])]);
    let signature = der(OCTETS, &[&key.sign(message)?]);
    Ok(der(SEQUENCE, &[VERSION, &name, &algorithm(SHA256), attributes, &algorithm(RSA), &signature]))
}

fn typed(oid: &[u8], content: &[u8]) -> Vec<u8> {
    der(SEQUENCE, &[&der(OID, &[oid]), &der(FIELD_0, &[content])])
}

fn algorithm(oid: &[u8]) -> Vec<u8> {
    der(SEQUENCE, &[&der(OID, &[oid]), NULL])
}

fn der(tag: u8, parts: &[&[u8]]) -> Vec<u8> {
    let body = parts.concat();
    let digits: Vec<u8> = body.len().to_be_bytes().into_iter().skip_while(|&byte| byte == 0).collect();
    let length = match u8::try_from(body.len()) {
        Ok(short @ ..0x80) => vec![short],
        _ => [&[0x80 | digits.len().to_le_bytes()[0]], &digits[..]].concat(),
    };
    [&[tag], &length[..], &body].concat()
}
