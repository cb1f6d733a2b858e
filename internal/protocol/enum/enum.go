// Package enum spells the values of the API's enums without their common prefix.
// It relies on the first value of each being named PREFIX_UNSPECIFIED.
package enum

import (
	"strings"
	"unicode"

	"google.golang.org/protobuf/reflect/protoreflect"
)

// Enum is a generated enum type.
type Enum interface {
	~int32
	protoreflect.Enum
	String() string
}

func prefix[E Enum]() string { return strings.TrimSuffix(E(0).String(), "UNSPECIFIED") }

// Name spells STATE_NOT_APPLIED as "NOT_APPLIED", and a newer release's value as its number.
func Name[E Enum](e E) string { return strings.TrimPrefix(e.String(), prefix[E]()) }

// Word is [Name] in lower case: "not_applied".
func Word[E Enum](e E) string { return strings.ToLower(Name(e)) }

// Named returns the value that has the [Name], or else the unspecified one.
func Named[E Enum](name string) E {
	if value := E(0).Descriptor().Values().ByName(protoreflect.Name(prefix[E]() + name)); value != nil {
		return E(value.Number())
	}
	return 0
}

// Known reports a value that is specified, and that this release defines.
func Known[E Enum](e E) bool { return e != 0 && e.Descriptor().Values().ByNumber(e.Number()) != nil }

// Values lists the [Known] values, as the proto file orders them.
func Values[E Enum]() []E {
	var values []E
	for all, i := E(0).Descriptor().Values(), 1; i < all.Len(); i++ {
		values = append(values, E(all.Get(i).Number()))
	}
	return values
}

// Normalize is the form in which to compare a word that a person typed.
// It makes not_applied, Not-Applied and "NOT APPLIED" alike.
func Normalize(word string) string {
	return strings.Map(func(r rune) rune {
		if r == '_' || unicode.In(r, unicode.White_Space, unicode.Dash, unicode.Cf) {
			return -1
		}
		return unicode.ToLower(r)
	}, word)
}
