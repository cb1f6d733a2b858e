package registry

import (
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"
	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/duration"
	"github.com/retryledger/retryledger/internal/protocol/ident"
	"github.com/retryledger/retryledger/internal/protocol/yamldoc"
)

// Values are read from their text and not from YAML's guess at their type, so
// "3" is 3 and a service may be called "no".

var errNoValue = errors.New("no value is given; write one, or leave the field out")

func readText(n *yaml.Node) (string, error) {
	text := strings.TrimSpace(n.Value)
	switch {
	case n.Kind != yaml.ScalarNode:
		return "", errors.New("expected a single value, not a list or a mapping")
	case !strings.HasPrefix(n.Tag, "!!"):
		return "", fmt.Errorf("YAML takes %s for a tag; put quotes around the value", ident.Quote(n.Tag))
	case yamldoc.IsNull(n) || text == "":
		return "", errNoValue
	}
	return text, nil
}

func readSwitch(n *yaml.Node) (bool, error) {
	text, err := readText(n)
	if err != nil {
		return false, err
	}
	switch strings.ToLower(text) {
	case "true", "yes", "on":
		return true, nil
	case "false", "no", "off":
		return false, nil
	}
	return false, fmt.Errorf("%s is neither true nor false", ident.Quote(text))
}

func readCount(n *yaml.Node) (uint32, error) {
	text, err := readText(n)
	if err != nil {
		return 0, err
	}
	// Some JSON writers have only floating-point numbers.
	count, err := strconv.ParseUint(strings.TrimSuffix(text, ".0"), 10, 32)
	if err != nil || count == 0 {
		return 0, fmt.Errorf("%s is not a whole number from 1 to %d", ident.Quote(text), maxLoggedAttempts)
	}
	return uint32(count), nil
}

var percentage = regexp.MustCompile(`^(\d+(?:\.\d+)?)\s*%$`)

// readPercent needs the sign, as 0.2 and 20 could each mean a fifth.
func readPercent(n *yaml.Node) (*float64, error) {
	text, err := readText(n)
	if err != nil {
		return nil, err
	}
	match := percentage.FindStringSubmatch(text)
	if match == nil {
		return nil, fmt.Errorf("%s is not a percentage; write a number and the %% sign, such as 20%%", ident.Quote(text))
	}
	percent, _ := strconv.ParseFloat(match[1], 64) // too many digits give infinity, which is out of range
	return &percent, nil
}

func readDuration(n *yaml.Node) (*durationpb.Duration, error) {
	text, err := readText(n)
	if err != nil {
		return nil, err
	}
	if strings.EqualFold(text, "forever") {
		return nil, errors.New("only keep_log and repeatable can be forever")
	}
	d, err := duration.Parse(text)
	if err != nil {
		return nil, err
	}
	return durationpb.New(d), nil
}

func readPeriod(n *yaml.Node) (*pb.Period, error) {
	if text, _ := readText(n); strings.EqualFold(text, "forever") {
		return &pb.Period{Length: &pb.Period_Forever{Forever: true}}, nil
	}
	d, err := readDuration(n)
	if err != nil {
		return nil, err
	}
	return period(d), nil
}

// readList also takes entries with commas and no brackets.
func readList(n *yaml.Node) ([]string, error) {
	var list []string
	for _, item := range yamldoc.Items(n) {
		text, err := readText(item)
		if errors.Is(err, errNoValue) {
			continue
		}
		if err != nil {
			return nil, errors.New("expected a list of plain values, such as [a, b]")
		}
		for entry := range strings.SplitSeq(text, ",") {
			if list = append(list, entry); len(list) > maxList {
				return nil, fmt.Errorf("the limit is %d entries", maxList)
			}
		}
	}
	return list, nil
}

func readStatuses(n *yaml.Node) (*pb.Statuses, error) {
	names, err := readList(n)
	if err != nil {
		return nil, err
	}
	if len(names) == 0 && n.Kind != yaml.SequenceNode {
		return nil, errors.New("no value is given; write [] for none, or leave the field out for the default")
	}
	return &pb.Statuses{Names: names}, nil
}
