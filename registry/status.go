package registry

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/internal/protocol/enum"
	"github.com/retryledger/retryledger/internal/protocol/ident"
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
	if enum.Normalize(text) == "canceled" { // Go's spelling
		text = "CANCELLED"
	}
	number := slices.IndexFunc(grpcCodes, func(code string) bool { return enum.Normalize(code) == enum.Normalize(text) })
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

// httpStatusFrom reads the HTTP statuses from least on.
func httpStatusFrom(least string) func(string) (string, error) {
	return func(text string) (string, error) {
		switch {
		case !httpStatus.MatchString(text):
			return "", fmt.Errorf("is not an HTTP status; an http step takes single codes from %s to 599", least)
		case text < least:
			return "", errSuccess
		}
		return text, nil
	}
}

func (c *candidate) normalizeStatuses() {
	if c.broken["binding"] {
		return // the protocol is not known
	}
	a := c.a
	failure, failureOrRedirect, refusal := canonicalCode, canonicalCode, "FAILED_PRECONDITION"
	retryOn, notAppliedOn := []string{"UNAVAILABLE", "DEADLINE_EXCEEDED", "RESOURCE_EXHAUSTED", "ABORTED"}, []string{}
	if a.GetHttp() != "" {
		failure, failureOrRedirect, refusal = httpStatusFrom("400"), httpStatusFrom("300"), "412"
		retryOn, notAppliedOn = []string{"408", "409", "425", "429", "502", "503", "504"}, protocol.DefaultNotAppliedOn()
	}
	a.RetryOn = c.statuses("retry_on", a.GetRetryOn(), retryOn, failure)
	a.NotAppliedOn = c.statuses("not_applied_on", a.GetNotAppliedOn(), notAppliedOn, failureOrRedirect)
	a.NotAppliedOn.Names = protocol.NotAppliedOn(a)

	// These two are stored unset at their defaults, so that the step does not shut out clients that lack the field.
	if a.UncertainOn = c.statuses("uncertain_on", a.GetUncertainOn(), nil, failureOrRedirect); len(a.UncertainOn.Names) == 0 {
		a.UncertainOn = nil
	}
	given := strings.TrimSpace(a.GetUncertainAs())
	if given != "" {
		var err error
		if a.UncertainAs, err = failure(given); errors.Is(err, errSuccess) {
			c.refuse("uncertain_as", "uncertain_as: %s would read as a success; give an error status, such as UNKNOWN or 502", ident.Quote(given))
		} else if err != nil {
			c.refuse("uncertain_as", "uncertain_as: %s %v", ident.Quote(given), err)
		}
	}
	if given == "" || a.GetUncertainAs() == refusal {
		a.UncertainAs = ""
	}

	for _, status := range a.GetUncertainOn().GetNames() {
		c.clash(slices.Contains(a.GetNotAppliedOn().GetNames(), status), "uncertain_on not_applied_on",
			"uncertain_on has %s, and so does %s; a status cannot both prove nothing and prove that nothing applied", status, c.show("not_applied_on"))
	}
	as := a.GetUncertainAs()
	c.clash(slices.Contains(slices.Concat(notAppliedOn, a.GetNotAppliedOn().GetNames()), as) || as == protocol.NotAppliedAs(as), "uncertain_as",
		`uncertain_as: %s would read as "not applied", and invite the work to be sent again; give another status, such as UNKNOWN or 502`, as)
	c.clash(as == "402", "uncertain_as", "uncertain_as: 402 would read as a declined card; give another status, such as 502")
}

// statuses checks a list of statuses, or supplies its default.
func (c *candidate) statuses(field string, given *pb.Statuses, names []string, canonical func(string) (string, error)) *pb.Statuses {
	if c.defaulted[field] = given == nil; given != nil {
		names = given.GetNames()
	}
	return &pb.Statuses{Names: c.canonicalList(field, names, func(name string) (string, error) {
		status, err := canonical(name)
		if err != nil {
			return "", fmt.Errorf("%s %w", ident.Quote(name), err)
		}
		return status, nil
	})}
}
