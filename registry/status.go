package registry

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// grpcCodes is in the order of the codes' numbers.
var grpcCodes = []string{
	"OK", "CANCELLED", "UNKNOWN", "INVALID_ARGUMENT", "DEADLINE_EXCEEDED", "NOT_FOUND",
	"ALREADY_EXISTS", "PERMISSION_DENIED", "RESOURCE_EXHAUSTED", "FAILED_PRECONDITION", "ABORTED",
	"OUT_OF_RANGE", "UNIMPLEMENTED", "INTERNAL", "UNAVAILABLE", "DATA_LOSS", "UNAUTHENTICATED",
}

var (
	httpStatus = regexp.MustCompile(`^[1-5]\d\d$`)
	errSuccess = errors.New("is not an error status; list only errors")
)

func canonicalCode(text string) (string, error) {
	text = strings.TrimSpace(text)
	if fold(text) == "canceled" { // Go's spelling
		text = "CANCELLED"
	}
	number := slices.IndexFunc(grpcCodes, func(code string) bool { return fold(code) == fold(text) })
	if n, err := strconv.Atoi(text); err == nil && n < len(grpcCodes) {
		number = n
	}
	switch {
	case number > 0:
		return grpcCodes[number], nil
	case number == 0:
		return "", errSuccess
	case httpStatus.MatchString(text):
		return "", errors.New("is an HTTP status, but this step takes gRPC codes, such as UNAVAILABLE")
	}
	if code := closest(text, grpcCodes); code != "" {
		return "", fmt.Errorf("is not a gRPC code; did you mean %s?", code)
	}
	return "", errors.New("is not a gRPC code, such as UNAVAILABLE")
}

func canonicalHTTPStatus(text string) (string, error) {
	text = strings.TrimSpace(text)
	switch {
	case !httpStatus.MatchString(text):
		return "", errors.New("is not an HTTP status; an http step takes single codes from 400 to 599")
	case text < "400":
		return "", errSuccess
	}
	return text, nil
}
