// Package fingerprint hashes requests so that every build, in any language,
// gets the same digest for the same request. docs/protocol.md has the rules.
package fingerprint

import (
	"slices"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/ident"
)

// Scheme names the algorithms of this package in an agreement.
const Scheme = "v1"

// Digest is a request's hashes before any key is applied. Two requests are the
// same if they agree in any one.
type Digest struct {
	Sum []byte
	// Canonical is alike for spellings that Sum tells apart. It is nil if it would add nothing.
	Canonical []byte
	// Whole also covers the ignored fields. It is nil if none are ignored.
	Whole []byte
}

// Header gives all the values of a request's header or metadata, by its name in lower case.
type Header func(name string) []string

// matched is each name and value of the headers that are part of a request on step a.
func (h Header) matched(a *pb.Agreement) []string {
	var parts []string
	for _, name := range slices.Sorted(slices.Values(a.GetMatchHeaders())) {
		for _, value := range h(name) {
			parts = append(parts, name, value)
		}
	}
	return parts
}

// Function hashes the payload of a guarded function. Having no media type, it
// is taken for JSON if it is an object or an array.
func Function(payload []byte) Digest {
	text := string(payload)
	digest := Digest{Sum: sum("function", text)}
	if looksLikeJSON(text) {
		if form, ok := jsonBody(text).canonical(nil); ok {
			digest.Canonical = sum("canonical function", string(sum(form...)))
		}
	}
	return digest
}

func sum(parts ...string) []byte {
	hash := ident.Sum(parts...)
	return hash[:]
}
