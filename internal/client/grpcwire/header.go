package grpcwire

import (
	"encoding/base64"
	"net/http"
	"strings"

	"google.golang.org/grpc/metadata"
)

// This file turns HTTP's headers into grpc-go's metadata, and back.

func isBinary(name string) bool { return strings.HasSuffix(strings.ToLower(name), "-bin") }

// MetadataOf is headers as grpc-go would show them. A binary value that is not base64 stays as it is.
func MetadataOf(h http.Header) metadata.MD {
	md := make(metadata.MD, len(h))
	for name, values := range h {
		if !isBinary(name) {
			md.Append(name, values...)
			continue
		}
		// Something on the path may have joined several values.
		for value := range strings.SplitSeq(strings.Join(values, ","), ",") {
			if decoded, err := base64.RawStdEncoding.DecodeString(strings.Trim(value, "= \t")); err == nil {
				value = string(decoded)
			}
			md.Append(name, value)
		}
	}
	return md
}

// AddMetadata adds md's values to those in h.
func AddMetadata(h http.Header, md metadata.MD) {
	for name, values := range md {
		for _, value := range values {
			h.Add(name, HeaderValue(name, value))
		}
	}
}

// HeaderValue is a value of the metadata with that name, as HTTP carries it.
func HeaderValue(name, value string) string {
	if isBinary(name) {
		return base64.RawStdEncoding.EncodeToString([]byte(value))
	}
	return value
}
